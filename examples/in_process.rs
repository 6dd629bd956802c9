//! Generates with no HTTP, twice, to show that a cache hit changes no bit.
//!
//! ```text
//! cargo run --release --example in_process -- HuggingFaceTB/SmolLM2-135M-Instruct [FLAGS OF SERVE]
//! ```

use std::error::Error;

use rekindle::{Engine, Event, LogitsDigest, Request};

const PROMPT: &str = "A lighthouse keeper wrote one line in his log each night for forty years, and most of them were about \
                      the weather, the oil and the ships that went by. On the last night he wrote:";

fn generate(engine: &Engine) -> Result<Vec<LogitsDigest>, Box<dyn Error>> {
    let mut request = Request::new(engine.encode(PROMPT)?);
    request.stop.max_tokens = Some(32);
    request.report.logits_digests = true;

    let mut digests = Vec::new();
    for event in engine.submit(request)? {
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
    let engine = Engine::start(std::env::args_os().skip(1))?;
    let (cold, cached) = (generate(&engine)?, generate(&engine)?);
    println!("equal logits: {}", cold == cached);
    Ok(())
}
