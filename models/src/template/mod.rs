//! Chat templates, rendered to the same text as Python's transformers gives.

mod json;
mod python;
mod settings;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value};

pub(crate) use self::settings::ChatSettings;
use crate::error::{ModelError, Result};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Follows the text to be continued, and so shows where that ends in the prompt and whether its end was trimmed.
const CONTINUE_MARK: &str = "REKINDLE_CONTINUES_HERE ";

/// A conversation to be made into a prompt.
#[derive(Debug, Clone, Default)]
pub struct ChatInput {
    /// As the template reads them: a tool call's `arguments` are an object, not JSON in a string.
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Opens the assistant's turn after the last message.
    pub add_generation_prompt: bool,
    /// Ends the prompt with the last message's text, so that the model carries it on.
    pub continue_final_message: bool,
    /// Further variables for the template, such as `enable_thinking`. They cannot replace the fields above.
    pub kwargs: Map<String, Value>,
}

/// A compiled template, and a second one for conversations with tools if the model has one.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// `bos_token`, `eos_token` and the like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    fn new(default: &str, tool_use: Option<&str>, special_tokens: Map<String, Value>) -> Result<Self> {
        let mut environment = python::environment();
        for (name, source) in [(DEFAULT, Some(default)), (TOOL_USE, tool_use)] {
            let Some(source) = source else { continue };
            environment.add_template_owned(name, python::translate(source)).map_err(|cause| {
                ModelError::Invalid(format!(
                    "the chat template is not valid ({cause}); pass another with --chat-template"
                ))
            })?;
        }
        Ok(Self { environment, source: python::with_unix_newlines(tool_use.unwrap_or(default)), special_tokens })
    }

    /// The Jinja text that renders a conversation with tools, whose markers tell how the model writes a call.
    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, input: &ChatInput) -> Result<String> {
        let mut messages = input.messages.clone();
        if !input.continue_final_message {
            return self.render_messages(messages, input);
        }
        let failure = |cause: &str| ModelError::Render(format!("continue_final_message {cause}"));
        if input.add_generation_prompt {
            return Err(failure("and add_generation_prompt exclude each other"));
        }
        final_text(&mut messages).ok_or_else(|| failure("needs text in the last message"))?.push_str(CONTINUE_MARK);
        let prompt = self.render_messages(messages, input)?;
        let (kept, rest) = prompt
            .rsplit_once(CONTINUE_MARK.trim_end())
            .ok_or_else(|| failure("needs the last message's text, which this template leaves out"))?;
        Ok(if rest.starts_with(' ') { kept } else { kept.trim_end() }.to_owned())
    }

    fn render_messages(&self, messages: Vec<Value>, input: &ChatInput) -> Result<String> {
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(input.kwargs.clone());
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), input.tools.clone().into());
        variables.insert("add_generation_prompt".into(), input.add_generation_prompt.into());
        let for_tools = input.tools.as_ref().and_then(|_| self.environment.get_template(TOOL_USE).ok());
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        template
            .and_then(|template| template.render(Serde(&variables)))
            .map_err(|cause| ModelError::Render(cause.to_string()))
    }
}

/// The last message's content, or the last text among its parts.
fn final_text(messages: &mut [Value]) -> Option<&mut String> {
    let text = match messages.last_mut()?.get_mut("content")? {
        Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text"))?,
        content => content,
    };
    if let Value::String(text) = text { Some(text) } else { None }
}
