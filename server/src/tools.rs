//! The tools that a request offers, and what it demands of their use.

use serde::Deserialize;
use serde_json::Value;

use crate::body::Fields;
use crate::error::{ApiError, ApiResult};
use crate::parsers::ToolCallFormat;

/// The functions that the model may call.
pub(crate) struct Tools {
    /// Not empty.
    pub functions: Vec<Function>,
    pub choice: ToolChoice,
    /// Whether an answer may hold more than one call.
    pub parallel: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ToolChoice {
    Auto,
    Required,
    /// The request named a function, and it is the only one left in the list.
    Named,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a name and parameters")]
pub(crate) struct Function {
    pub name: String,
    /// A JSON schema.
    pub parameters: Option<serde_json::Map<String, Value>>,
    pub strict: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolFields {
    tools: Vec<Tool>,
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a function")]
struct Tool {
    function: Function,
}

impl Tools {
    /// `None` if the model is to call nothing.
    pub fn read(fields: &Fields<'_>, format: ToolCallFormat) -> ApiResult<Option<Self>> {
        let invalid = |problem: &str| Err(ApiError::invalid("tool_choice", problem));
        let ToolFields { tools, tool_choice, parallel_tool_calls } = fields.read()?;
        let mut functions: Vec<_> = tools.into_iter().map(|tool| tool.function).collect();
        if let Some(index) = functions.iter().position(|function| function.name.is_empty()) {
            return Err(ApiError::invalid(&format!("tools[{index}].function.name"), "cannot be empty"));
        }
        let word = if tool_choice.is_null() { Some("auto") } else { tool_choice.as_str() };
        let choice = match (word, tool_choice["function"]["name"].as_str()) {
            (Some("none"), _) => return Ok(None),
            (Some("auto"), _) if functions.is_empty() => return Ok(None),
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => {
                functions.retain(|function| function.name == name);
                ToolChoice::Named
            }
            _ => return invalid(r#"expected "none", "auto", "required" or {"function": {"name": NAME}}"#),
        };
        if functions.is_empty() {
            return invalid("it demands a function that `tools` does not hold");
        }
        // A call that is demanded is forced by a grammar, so it needs no help from the template.
        if choice == ToolChoice::Auto && format == ToolCallFormat::None {
            return invalid(
                "\"auto\" needs a tool-call format, and the chat template has none that this server knows; \
                 use \"required\", name a function, or serve with --tool-call-parser hermes",
            );
        }
        let parallel = choice != ToolChoice::Named && parallel_tool_calls.unwrap_or(true);
        Ok(Some(Self { functions, choice, parallel }))
    }

    pub fn most_calls(&self) -> usize {
        if self.parallel { usize::MAX } else { 1 }
    }
}
