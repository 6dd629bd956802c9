//! Generates with no HTTP, twice, to show that a cache hit changes no bit.
//!
//! ```text
//! cargo run --release --example in_process -- [MODEL]
//! ```

use std::error::Error;

use rekindle::{Engine, EngineConfig, Event, LogitsDigest, Request};

const PROMPT: &str = "A lighthouse keeper wrote one line in his log each night for forty years, and most of them were about \
                      the weather, the oil and the ships that went by. On the last night he wrote:";

fn generate(engine: &Engine) -> Result<Vec<LogitsDigest>, Box<dyn Error>> {
    let mut request = Request::new(engine.model().tokenizer.encode(PROMPT, true)?);
    request.stop.max_tokens = Some(32);
    request.report.logits_digests = true;

    let (mut generation, mut digests) = (engine.submit(request)?, Vec::new());
    while let Some(event) = generation.blocking_next() {
        match event? {
            Event::Prompt(prompt) => print!("[{} tokens cached]", prompt.cached.total()),
            Event::Token(token) => {
                print!("{}", token.text);
                digests.extend(token.logits_digest);
            }
            _ => {}
        }
    }
    println!();
    Ok(digests)
}

fn main() -> Result<(), Box<dyn Error>> {
    let model = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let engine = Engine::start(&EngineConfig::new(model))?;
    let (cold, cached) = (generate(&engine)?, generate(&engine)?);
    println!("equal logits: {}", cold == cached);
    Ok(())
}
