//! Chat templates against transformers.

use rekindle_models::{ChatInput, Model, ModelOptions};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::Checkpoint;
use crate::{assert_refused, cases, open};

const MAX_BYTES: usize = 10_000;

#[derive(Deserialize)]
struct Case {
    tokenizer_config: Value,
    messages: Vec<Value>,
    options: Map<String, Value>,
    prompt: String,
}

fn tiny_with(template: &str) -> ModelOptions {
    let mut options = ModelOptions::new("dummy:tiny");
    options.chat_template = Some(template.into());
    options
}

fn render(model: Model, input: &ChatInput) -> Result<String, String> {
    model.chat_template.unwrap().render(input.clone(), MAX_BYTES).map_err(|error| error.to_string())
}

#[test]
fn prompts_equal_those_of_transformers() {
    let checkpoint = Checkpoint::qwen2();
    for Case { tokenizer_config, messages, mut options, prompt } in cases(include_str!("expected/prompts.json")) {
        checkpoint.write("tokenizer_config.json", tokenizer_config.to_string());
        let input = ChatInput {
            messages,
            tools: options.remove("tools").and_then(|tools| tools.as_array().cloned()),
            add_generation_prompt: options.remove("add_generation_prompt").is_some(),
            continue_final_message: options.remove("continue_final_message").is_some(),
            kwargs: options,
        };
        assert_eq!(render(checkpoint.open(), &input), Ok(prompt), "{tokenizer_config}");
    }
}

#[test]
fn an_option_beats_a_template_file_which_beats_the_tokenizers_config() {
    let checkpoint = Checkpoint::qwen2();
    assert!(checkpoint.open().chat_template.is_none());
    let mut options = checkpoint.options();
    let prompt = |options: &ModelOptions| render(Model::open(options).unwrap(), &ChatInput::default()).unwrap();
    checkpoint.write("tokenizer_config.json", r#"{"chat_template": "config"}"#);
    assert_eq!(prompt(&options), "config");
    checkpoint.write("chat_template.jinja", "file");
    assert_eq!(prompt(&options), "file");
    checkpoint.write("mine.jinja", "mine");
    options.chat_template = checkpoint.path("mine.jinja").to_str().map(str::to_owned);
    assert_eq!(prompt(&options), "mine");
    options.chat_template = Some("{{ 'inline' }}".into());
    assert_eq!(prompt(&options), "inline");
}

#[test]
fn a_template_that_cannot_be_had_is_refused_at_the_start() {
    assert_refused(&tiny_with("missing.jinja"), "neither a file nor a Jinja template");
    assert_refused(&tiny_with("{% if %}"), "the chat template is not valid");
}

#[test]
fn messages_that_cannot_be_rendered_give_the_reason() {
    let continued = |content: Value, add_generation_prompt| ChatInput {
        messages: vec![json!({ "role": "assistant", "content": content })],
        continue_final_message: true,
        add_generation_prompt,
        ..ChatInput::default()
    };
    for (template, input, cause) in [
        ("{{ raise_exception('Roles must alternate') }}", ChatInput::default(), "Roles must alternate"),
        ("{{ messages }}", continued(json!("a"), true), "exclude each other"),
        ("{{ messages }}", continued(Value::Null, false), "needs text"),
        ("{{ 1 }}", continued(json!("a"), false), "leaves out"),
        ("{{ 'a' * 10000 }}b", ChatInput::default(), "over the limit of 10000 bytes"),
        ("{% for _ in range(999) %}{% for _ in range(999) %}{% endfor %}{% endfor %}", ChatInput::default(), "steps"),
    ] {
        let message = render(Model::open(&tiny_with(template)).unwrap(), &input).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_dummy_template_is_chatml_and_its_variables_cannot_replace_the_messages() {
    let input = ChatInput {
        messages: vec![json!({ "role": "user", "content": "Hi" })],
        add_generation_prompt: true,
        kwargs: Map::from_iter([("messages".into(), json!([]))]),
        ..ChatInput::default()
    };
    assert_eq!(render(open("dummy:tiny"), &input).unwrap(), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}
