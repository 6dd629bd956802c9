//! From a request's messages to a prompt, through the model's chat template.

use rekindle_models::ChatInput;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::body::Fields;
use crate::error::{ApiError, ApiResult};
use crate::limits;

/// The request fields that shape a chat prompt.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Conversation {
    messages: Vec<Message>,
    /// As they were sent, because templates print them key by key.
    tools: Vec<Value>,
    add_generation_prompt: Option<bool>,
    continue_final_message: bool,
    add_special_tokens: bool,
    chat_template_kwargs: Map<String, Value>,
    documents: Option<Vec<Value>>,
    reasoning_effort: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a role and content")]
struct Message {
    role: Role,
    #[serde(default)]
    content: Value,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase", variant_identifier)]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a function")]
struct ToolCall {
    id: Option<String>,
    function: FunctionCall,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and arguments")]
struct FunctionCall {
    name: String,
    #[serde(default)]
    arguments: Value,
}

/// A rendered conversation.
pub(crate) struct ChatPrompt {
    pub text: String,
    pub ids: Vec<u32>,
    /// The text of the last message, if the model is to continue it.
    pub continued: Option<String>,
}

impl Conversation {
    /// Renders and tokenizes the request's messages. This blocks.
    pub fn prompt(app: &App, fields: &Fields<'_>) -> ApiResult<ChatPrompt> {
        let conversation: Self = fields.read()?;
        let Some(template) = &app.model().chat_template else {
            let problem = "this model has no chat template; use /v1/completions, or serve it with --chat-template";
            return Err(ApiError::invalid("messages", problem));
        };
        let add_special_tokens = conversation.add_special_tokens;
        let input = conversation.into_input(fields, template.source())?;
        let last = input.messages.last().filter(|_| input.continue_final_message);
        let continued = last.and_then(|last| last["content"].as_str()).map(str::to_owned);
        let max_bytes = limits::prompt_text(app.max_model_len()).most;
        let text = template.render(input, max_bytes).map_err(|error| ApiError::invalid("messages", error))?;
        Ok(ChatPrompt { ids: app.encode("messages", &text, add_special_tokens)?, text, continued })
    }

    fn into_input(self, fields: &Fields<'_>, template: &str) -> ApiResult<ChatInput> {
        if self.messages.is_empty() {
            return Err(ApiError::invalid("messages", "give at least one message"));
        }
        let add_generation_prompt = self.add_generation_prompt.unwrap_or(!self.continue_final_message);
        if add_generation_prompt && self.continue_final_message {
            return Err(ApiError::invalid("continue_final_message", "needs `add_generation_prompt` to be false"));
        }
        let mut kwargs = self.chat_template_kwargs;
        if let Some(effort) = self.reasoning_effort {
            kwargs.entry("enable_thinking").or_insert((effort != "none").into());
            kwargs.insert("reasoning_effort".into(), effort.into());
        }
        kwargs.extend(self.documents.map(|documents| ("documents".into(), documents.into())));

        let knows_developer = template.contains("'developer'") || template.contains("\"developer\"");
        let messages = self.messages.into_iter().enumerate();
        Ok(ChatInput {
            messages: messages
                .map(|(i, message)| message.for_template(fields, i, knows_developer))
                .collect::<ApiResult<_>>()?,
            tools: (!self.tools.is_empty()).then_some(self.tools),
            add_generation_prompt,
            continue_final_message: self.continue_final_message,
            kwargs,
        })
    }
}

impl Message {
    /// The message as templates expect it: its content a string, and its calls' arguments objects.
    fn for_template(self, fields: &Fields<'_>, index: usize, knows_developer: bool) -> ApiResult<Value> {
        let role = match self.role {
            Role::Developer if knows_developer => "developer",
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let content = text_of(self.content, self.role)
            .map_err(|problem| ApiError::invalid(&format!("messages[{index}].content"), problem))?;
        let mut calls = Vec::new();
        for (i, ToolCall { id, function }) in self.tool_calls.into_iter().flatten().enumerate() {
            let path = format!("messages[{index}].tool_calls[{i}].function.arguments");
            let arguments = parsed(fields, &path, function.arguments)?;
            calls.push(
                json!({"id": id, "type": "function", "function": {"name": function.name, "arguments": arguments}}),
            );
        }
        let reasoning = self.reasoning.or(self.reasoning_content);
        let message = [
            ("role", role.into()),
            ("content", content.into()),
            ("name", self.name.into()),
            ("reasoning", reasoning.clone().into()),
            ("reasoning_content", reasoning.into()),
            ("tool_calls", (!calls.is_empty()).then_some(calls).into()),
            ("tool_call_id", self.tool_call_id.into()),
        ];
        Ok(message.into_iter().filter(|(_, value): &(_, Value)| !value.is_null()).collect())
    }
}

/// A content's text. Parts are joined with newlines, as vLLM joins them.
fn text_of(content: Value, role: Role) -> Result<String, String> {
    match content {
        Value::String(text) => Ok(text),
        Value::Null if role == Role::Assistant => Ok(String::new()),
        Value::Array(parts) => Ok(parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err("expected a string or a list of text parts".into()),
    }
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    let text = match part["type"].as_str() {
        None => part.as_str().or(part["text"].as_str()),
        Some("text" | "input_text" | "output_text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some(other) => return Err(format!("this server takes only text, not parts of type `{other}`")),
    };
    text.ok_or_else(|| "a text part needs a string in `text`".into())
}

/// Arguments travel as a string of JSON, which a template's `tojson` would quote a second time.
fn parsed(fields: &Fields<'_>, path: &str, arguments: Value) -> ApiResult<Value> {
    match arguments {
        Value::Null => Ok(json!({})),
        Value::String(text) if text.trim().is_empty() => Ok(json!({})),
        Value::String(text) => fields.parse_quoted(path, &text),
        parsed => Ok(parsed),
    }
}
