//! Sets of texts, and their translation into llguidance's dialect of Lark.

use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::GrammarError;

/// A set of texts, to one of which an output can be held.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Pattern {
    /// This very text.
    Literal(String),
    /// The texts that this expression, in the `regex` crate's syntax, matches from end to end.
    Regex(String),
    /// The JSON values that this schema allows, on one line and with their properties in the schema's order.
    Json(Value),
    /// The first string, any text, and the second string where it first occurs.
    Between(String, String),
    /// Each of these in turn.
    Sequence(Vec<Pattern>),
    /// One of these.
    AnyOf(Vec<Pattern>),
    /// This, or nothing.
    Optional(Box<Pattern>),
    /// This once or more, with the string in between.
    Separated(Box<Pattern>, String),
}

impl Pattern {
    pub(super) fn to_lark(&self) -> Result<String, GrammarError> {
        let mut rules = Vec::new();
        let start = self.add_rule(&mut rules)?;
        Ok(format!("start: {start}\n{}\n", rules.join("\n")))
    }

    /// Adds a rule for this pattern, after those for its parts, and gives its name.
    fn add_rule(&self, rules: &mut Vec<String>) -> Result<String, GrammarError> {
        let mut joined = |parts: &[Self], separator| -> Result<String, GrammarError> {
            Ok(parts.iter().map(|part| part.add_rule(rules)).collect::<Result<Vec<_>, _>>()?.join(separator))
        };
        let body = match self {
            Self::Literal(text) => quoted(text),
            Self::Regex(regex) => slashed(regex)?,
            Self::Json(schema) => format!("%json {}", on_one_line(schema)?),
            Self::Between(open, close) => {
                slashed(&format!("{}(?s:.*){}", regex_syntax::escape(open), regex_syntax::escape(close)))?
            }
            Self::Sequence(parts) => joined(parts, " ")?,
            Self::AnyOf(parts) if parts.is_empty() => return Err(GrammarError::new("there is nothing to choose from")),
            // llguidance follows at most 2,000 rules at once, and any number of strings within one expression.
            Self::AnyOf(parts) if let Some(texts) = parts.iter().map(Self::escaped).collect::<Option<Vec<_>>>() => {
                slashed(&texts.join("|"))?
            }
            Self::AnyOf(parts) => joined(parts, " | ")?,
            Self::Optional(part) => format!("{}?", part.add_rule(rules)?),
            Self::Separated(part, separator) => format!("{0} ({1} {0})*", part.add_rule(rules)?, quoted(separator)),
        };
        let name = format!("r{}", rules.len());
        let laziness = if matches!(self, Self::Between(..)) { "[lazy]" } else { "" };
        rules.push(format!("{name}{laziness}: {body}"));
        Ok(name)
    }

    /// A literal as a regular expression.
    fn escaped(&self) -> Option<String> {
        if let Self::Literal(text) = self { Some(regex_syntax::escape(text)) } else { None }
    }
}

/// Lark's strings are JSON's, except that DEL needs an escape too.
fn quoted(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}

/// The expression is parsed here first, so that a fault is shown in the caller's own text.
fn slashed(regex: &str) -> Result<String, GrammarError> {
    regex_syntax::parse(regex).map_err(GrammarError::new)?;
    // Lark would read an empty `//` as a comment.
    Ok(format!("/{}/", regex_to_lark(if regex.is_empty() { "()" } else { regex }, "dw")))
}

/// A small model that is free to write whitespace may never stop.
fn on_one_line(schema: &Value) -> Result<Value, GrammarError> {
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        _ => return Err(GrammarError::new("a JSON schema must be an object")),
    };
    let layout = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    schema.insert("x-guidance".into(), layout);
    Ok(schema.into())
}
