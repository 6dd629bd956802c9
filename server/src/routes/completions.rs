//! `/v1/completions`.

use crate::access::Arrival;
use crate::app::App;
use crate::body::Fields;
use crate::constraint;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::logprobs::Speller;
use crate::memory::Charge;
use crate::options::Options;
use crate::parsers::Thinking;
use crate::reply::{Reply, TextWriter};

/// OpenAI's default on this route.
const MAX_TOKENS: usize = 16;

enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub(super) fn start(
    app: &App,
    fields: &Fields<'_>,
    arrival: Arrival,
    mut held: Charge,
) -> ApiResult<Reply<TextWriter>> {
    let options = Options::read(fields)?;
    let echo = fields.get("echo")?.unwrap_or(false);
    let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
    let prompts = read_prompts(fields, options.n())?;

    let mut base = options.request(&app.model().generation)?;
    base.report.logprobs = fields.get("logprobs")?;
    limits::ALTERNATIVES.check("logprobs", base.report.logprobs.unwrap_or(0))?;
    base.stop.max_tokens = Some(options.max_tokens.unwrap_or(MAX_TOKENS));
    if echo {
        base.report.prompt_logprobs = base.report.prompt_logprobs.max(base.report.logprobs);
        // `max_tokens: 0` scores the prompt alone. The engine always makes one token, which the writer drops.
        base.stop.max_tokens = base.stop.max_tokens.max(Some(1));
    }
    base.grammar = constraint::grammar(app, fields, None, Thinking::Over)?;
    held.add(prompts.len() * options.n() * constraint::bytes_per_choice(fields, &base))?;

    let (mut requests, mut echoes) = (Vec::new(), Vec::new());
    for prompt in prompts {
        let mut request = base.clone();
        let text;
        (request.prompt, text) = match prompt {
            Prompt::Text(text) => (app.encode("prompt", &text, add_special_tokens)?, echo.then_some(text)),
            Prompt::Ids(ids) => (ids, None),
        };
        // One bad prompt in a list refuses the request before any other is started or tokenized.
        app.engine.validate(&request).map_err(|error| ApiError::refused(error, "prompt"))?;
        let echoed = if echo && text.is_none() { Some(app.decode("prompt", &request.prompt)?) } else { text };
        held.add(options.n() * echoed.as_ref().map_or(0, String::len))?;
        echoes.push(echoed);
        requests.push(request);
    }
    let speller = Speller::new(&app.model().tokenizer, options.return_tokens_as_token_ids);
    Reply::start(app, arrival, held, &options, &requests, |index, prompt| {
        TextWriter::new(index, &options, &requests[prompt], speller.clone(), echoes[prompt].as_deref())
    })
}

/// Goes by the JSON's first characters, because serde's untagged enums would first copy every token id into a tree.
fn read_prompts(fields: &Fields<'_>, n: usize) -> ApiResult<Vec<Prompt>> {
    let mut opening = fields.text("prompt").chars().filter(|c| !c.is_ascii_whitespace());
    let prompts = match (opening.next(), opening.next()) {
        (Some('['), Some(item @ ('"' | '['))) => {
            limits::CHOICES.check("prompt", fields.items("prompt") * n)?;
            match item {
                '"' => fields.require("prompt").map(|texts: Vec<_>| texts.into_iter().map(Prompt::Text).collect()),
                _ => fields.require("prompt").map(|lists: Vec<_>| lists.into_iter().map(Prompt::Ids).collect()),
            }
        }
        (Some('['), _) => fields.require("prompt").map(|ids| vec![Prompt::Ids(ids)]),
        _ => fields.require("prompt").map(|text| vec![Prompt::Text(text)]),
    };
    prompts.map_err(|_| ApiError::invalid("prompt", "expected a string, a list of token ids, or a list of either"))
}
