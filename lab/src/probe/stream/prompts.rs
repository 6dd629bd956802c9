//! Raw prompts that offer a tool and ask for its use, as each family's chat template would render them.

const TOOL: &str = r#"{"type": "function", "function": {"name": "get_weather", "description": "Gives the current weather in a city.", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}}}"#;
const QUESTION: &str = "What is the weather in Lisbon right now?";

/// A family of models that share a way of calling tools.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Family {
    /// Qwen2.5, Qwen3 and other ChatML models
    Qwen,
    /// Mistral-7B-Instruct-v0.3
    Mistral,
    /// Llama-3.1 and Llama-3.2
    Llama,
}

impl Family {
    pub fn of_model(name: &str) -> Self {
        match name.to_lowercase() {
            name if name.contains("mistral") => Self::Mistral,
            name if name.contains("llama") && !name.contains("qwen") => Self::Llama,
            _ => Self::Qwen,
        }
    }

    /// The prompt, without the beginning-of-sequence token that the server's tokenizer adds.
    pub fn prompt(self) -> String {
        match self {
            Self::Qwen => format!(
                "<|im_start|>system\nYou can call these functions:\n<tools>\n{TOOL}\n</tools>\n\nWrite each call as\n\
                 <tool_call>\n{{\"name\": <function-name>, \"arguments\": <args-json-object>}}\n</tool_call><|im_end|>\n\
                 <|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
            ),
            Self::Mistral => format!("[AVAILABLE_TOOLS] [{TOOL}][/AVAILABLE_TOOLS][INST] {QUESTION}[/INST]"),
            Self::Llama => format!(
                "<|start_header_id|>system<|end_header_id|>\n\nEnvironment: ipython\n\n<|eot_id|>\
                 <|start_header_id|>user<|end_header_id|>\n\nAnswer with a call to this function, written as \
                 {{\"name\": function name, \"parameters\": its arguments as an object}}.\n\n{TOOL}\n\n{QUESTION}<|eot_id|>\
                 <|start_header_id|>assistant<|end_header_id|>\n\n"
            ),
        }
    }
}
