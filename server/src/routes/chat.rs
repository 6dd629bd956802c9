//! `/v1/chat/completions`.

use crate::access::Arrival;
use crate::app::App;
use crate::body::Fields;
use crate::constraint;
use crate::conversation::Conversation;
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::logprobs::Speller;
use crate::memory::Charge;
use crate::options::Options;
use crate::parsers::{Parser, Thinking};
use crate::reply::{ChatWriter, Reply};
use crate::tools::{ToolChoice, Tools};

pub(super) fn start(
    app: &App,
    fields: &Fields<'_>,
    arrival: Arrival,
    mut held: Charge,
) -> ApiResult<Reply<ChatWriter>> {
    let model = app.model();
    let options = Options::read(fields)?;
    if fields.get("echo")? == Some(true) {
        return Err(ApiError::invalid("echo", "only /v1/completions supports it"));
    }
    let tools = Tools::read(fields, app.tool_call_format)?;
    let prompt = Conversation::prompt(app, fields)?;
    let thinking = Thinking::after(&prompt, app.reasoning_format);
    let keeps_reasoning = fields.get("include_reasoning")?.unwrap_or(true);
    let parser = Parser::new(thinking, keeps_reasoning, tools.as_ref().map_or(0, Tools::most_calls));

    let mut request = options.request(&model.generation)?;
    request.prompt = prompt.ids;
    request.stop.max_tokens = options.max_tokens.or(model.generation.max_new_tokens);
    request.report.logprobs = read_logprobs(fields)?;
    // Some tokenizers count the markers as special, and the parser must see them.
    request.report.skip_special_tokens &= !parser.markers().any(|marker| is_special(app, marker));
    request.grammar = constraint::grammar(app, fields, tools.as_ref(), thinking)?;
    // An overlong prompt is called that, whatever limit on all its choices it breaks too.
    app.engine.validate(&request).map_err(|error| ApiError::refused(error, "messages"))?;
    held.add(options.n() * constraint::bytes_per_choice(fields, &request))?;

    let speller = Speller::new(&model.tokenizer, options.return_tokens_as_token_ids);
    let named_call = tools.is_some_and(|tools| tools.choice == ToolChoice::Named);
    Reply::start(app, arrival, held, &options, std::slice::from_ref(&request), |index, _| {
        ChatWriter::new(index, &options, &request, speller.clone(), parser.clone(), named_call)
    })
}

/// How many alternatives to report for each token, if logprobs are wanted.
fn read_logprobs(fields: &Fields<'_>) -> ApiResult<Option<usize>> {
    let wanted = fields.get("logprobs")?.unwrap_or(false);
    let alternatives = fields.get("top_logprobs")?.unwrap_or(0);
    limits::ALTERNATIVES.check("top_logprobs", alternatives)?;
    if alternatives > 0 && !wanted {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok(wanted.then_some(alternatives))
}

fn is_special(app: &App, text: &str) -> bool {
    app.model().tokenizer.inner().get_added_vocabulary().is_special_token(text)
}
