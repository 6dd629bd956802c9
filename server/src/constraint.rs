//! What a request demands of its answer's form, as a grammar for the engine.

use rekindle_engine::{Grammar, Pattern, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::body::Fields;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::parsers::{CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Thinking};
use crate::tools::{Function, ToolChoice, Tools};

const RESPONSE_FORMAT: &str = "response_format";
const STRUCTURED_OUTPUTS: &str = "structured_outputs";
const TOOLS: &str = "tools";
/// About how many times its size in the request a grammar takes in each choice that follows it.
const COMPILED_GROWTH: usize = 4;

#[derive(Default, Deserialize)]
#[serde(default)]
struct FormatFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: StructuredOutputs,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a type")]
struct ResponseFormat {
    r#type: FormatType,
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", variant_identifier)]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and a schema")]
struct NamedSchema {
    schema: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object with json, regex or choice")]
struct StructuredOutputs {
    /// A schema, or a string that holds one.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<Value>,
    structural_tag: Option<Value>,
    whitespace_pattern: Option<Value>,
}

/// Compiles the grammar of the whole answer, if the request constrains it. This blocks.
pub(crate) fn grammar(
    app: &App,
    fields: &Fields<'_>,
    tools: Option<&Tools>,
    thinking: Thinking,
) -> ApiResult<Option<Grammar>> {
    let compile = |field: &str, answer| {
        limits::GRAMMAR.check(field, fields.text(field).len())?;
        limits::REGEXES.check(field, regex_bytes(&answer))?;
        app.engine.compile(&after_thought(thinking, answer)).map_err(|error| ApiError::invalid(field, error))
    };
    let content = content_pattern(fields)?;
    // Compiled alone even if there are tools, so that a fault is blamed on the right field.
    let content_grammar = content.clone().map(|(field, pattern)| compile(field, pattern)).transpose()?;
    let Some(tools) = tools else { return Ok(content_grammar) };
    let answer = match content {
        _ if tools.choice != ToolChoice::Auto => calls(tools),
        Some((_, content)) => Pattern::AnyOf(vec![content, calls(tools)]),
        None if tools.functions.iter().any(|function| function.strict == Some(true)) => text_and_calls(tools),
        None => return Ok(None),
    };
    compile(TOOLS, answer).map(Some)
}

/// An estimate of the memory that the request's grammar takes, since each choice has a copy.
pub(crate) fn bytes_per_choice(fields: &Fields<'_>, request: &Request) -> usize {
    let sources = [RESPONSE_FORMAT, STRUCTURED_OUTPUTS, TOOLS].map(|field| fields.text(field).len());
    request.grammar.as_ref().map_or(0, |_| COMPILED_GROWTH * sources.iter().sum::<usize>())
}

fn regex_bytes(pattern: &Pattern) -> usize {
    match pattern {
        Pattern::Regex(regex) => regex.len(),
        Pattern::Json(schema) => regex_bytes_in(schema),
        Pattern::Sequence(parts) | Pattern::AnyOf(parts) => parts.iter().map(regex_bytes).sum(),
        Pattern::Optional(part) | Pattern::Separated(part, _) => regex_bytes(part),
        _ => 0,
    }
}

fn regex_bytes_in(schema: &Value) -> usize {
    let own = |key: &str, value: &Value| match (key, value) {
        ("pattern", Value::String(regex)) => regex.len(),
        ("patternProperties", Value::Object(by_regex)) => by_regex.keys().map(String::len).sum(),
        _ => 0,
    };
    match schema {
        Value::Array(items) => items.iter().map(regex_bytes_in).sum(),
        Value::Object(keywords) => keywords.iter().map(|(key, value)| own(key, value) + regex_bytes_in(value)).sum(),
        _ => 0,
    }
}

/// The form of the answer's content, and the field that asks for it.
fn content_pattern(fields: &Fields<'_>) -> ApiResult<Option<(&'static str, Pattern)>> {
    let FormatFields { response_format, structured_outputs } = fields.read()?;
    let mut patterns = Vec::new();
    patterns.extend(response_format.map_or(Ok(None), ResponseFormat::pattern)?.map(|p| (RESPONSE_FORMAT, p)));
    patterns.extend(structured_outputs.patterns(fields)?.into_iter().map(|p| (STRUCTURED_OUTPUTS, p)));
    if patterns.len() > 1 {
        return Err(ApiError::invalid(
            STRUCTURED_OUTPUTS,
            "give only one of json, regex, choice and `response_format`",
        ));
    }
    Ok(patterns.pop())
}

impl ResponseFormat {
    fn pattern(self) -> ApiResult<Option<Pattern>> {
        match (self.r#type, self.json_schema.and_then(|named| named.schema)) {
            (FormatType::Text, _) => Ok(None),
            (FormatType::JsonObject, _) => Ok(Some(any_object())),
            (FormatType::JsonSchema, Some(schema)) => Ok(Some(Pattern::Json(schema.into()))),
            (FormatType::JsonSchema, None) => {
                Err(ApiError::invalid(RESPONSE_FORMAT, "`json_schema.schema` is missing"))
            }
        }
    }
}

impl StructuredOutputs {
    fn patterns(self, fields: &Fields<'_>) -> ApiResult<Vec<Pattern>> {
        if self.grammar.or(self.structural_tag).or(self.whitespace_pattern).is_some() {
            let problem = "this server supports only json, json_object, regex and choice";
            return Err(ApiError::invalid(STRUCTURED_OUTPUTS, problem));
        }
        let schema = match self.json {
            Some(Value::String(quoted)) => Some(fields.parse_quoted(STRUCTURED_OUTPUTS, &quoted)?),
            schema => schema,
        };
        let patterns = [
            schema.map(Pattern::Json),
            (self.json_object == Some(true)).then(any_object),
            self.regex.map(Pattern::Regex),
            self.choice.map(|choices| Pattern::AnyOf(choices.into_iter().map(Pattern::Literal).collect())),
        ];
        Ok(patterns.into_iter().flatten().collect())
    }
}

fn any_object() -> Pattern {
    Pattern::Json(json!({"type": "object"}))
}

/// The constraint is on the answer, so a model that thinks first does so freely.
fn after_thought(thinking: Thinking, answer: Pattern) -> Pattern {
    let gap = || Pattern::Optional(Pattern::Literal("\n\n".into()).into());
    let thought = |open: &str| Pattern::Sequence(vec![Pattern::Between(open.into(), THINK_CLOSE.into()), gap()]);
    match thinking {
        Thinking::Possible => Pattern::Sequence(vec![Pattern::Optional(thought(THINK_OPEN).into()), answer]),
        Thinking::Begun => Pattern::Sequence(vec![thought(""), answer]),
        Thinking::Over => answer,
    }
}

/// One or more calls and nothing else, laid out as Qwen's template lays them out.
fn calls(tools: &Tools) -> Pattern {
    let call = Pattern::Sequence(vec![Pattern::Literal(CALL_OPEN.into()), rest_of_call(tools)]);
    if tools.parallel { Pattern::Separated(call.into(), "\n".into()) } else { call }
}

/// Free text, in which whatever opens as a call is a valid one.
fn text_and_calls(tools: &Tools) -> Pattern {
    let call = Pattern::Sequence(vec![Pattern::Between(String::new(), CALL_OPEN.into()), rest_of_call(tools)]);
    let calls = Pattern::Separated(call.into(), String::new());
    Pattern::Sequence(vec![Pattern::Optional(calls.into()), Pattern::Regex("(?s:.*)".into())])
}

fn rest_of_call(tools: &Tools) -> Pattern {
    let bodies = tools.functions.iter().map(|function| {
        let head = format!("\n{{\"name\": {}, \"arguments\": ", json!(function.name));
        Pattern::Sequence(vec![Pattern::Literal(head), Pattern::Json(arguments_schema(function))])
    });
    Pattern::Sequence(vec![Pattern::AnyOf(bodies.collect()), Pattern::Literal(format!("}}\n{CALL_CLOSE}"))])
}

/// Arguments are an object, and a function takes only those that it lists unless its schema says otherwise.
fn arguments_schema(function: &Function) -> Value {
    let mut schema = function.parameters.clone().unwrap_or_default();
    if schema.is_empty() || schema.contains_key("properties") {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.entry("type").or_insert("object".into());
    schema.into()
}
