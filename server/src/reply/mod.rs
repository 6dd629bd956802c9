//! From the engine's events to an HTTP reply, streamed or whole.

mod chat;
mod size;
mod stream;
mod text;
mod writer;

use std::time::SystemTime;

use axum::http::StatusCode;
use axum::response::Response;
use futures::stream::{BoxStream, SelectAll, StreamExt, unfold};
use rekindle_engine::{EngineError, Event, Finish, Generation, Request, Token};
use serde::Serialize;

use crate::access::Arrival;
use crate::app::App;
use crate::blocking::off_workers;
use crate::error::{ApiError, ApiResult};
use crate::memory::Charge;
use crate::options::{Options, UsageReports};
use crate::shutdown::Cutoff;
use crate::usage::{Meter, Usage};
pub(crate) use chat::ChatWriter;
pub(crate) use text::TextWriter;
pub(crate) use writer::Writer;
use writer::{Form, PromptFields};

/// A request whose choices the engine is generating. Dropping it aborts them.
pub(crate) struct Reply<W> {
    head: Head,
    form: Form,
    usage_reports: UsageReports,
    /// Choice `i` belongs to prompt `i / n`.
    n: usize,
    writers: Vec<W>,
    events: SelectAll<BoxStream<'static, (usize, Result<Event, EngineError>)>>,
    meter: Meter,
    held: Charge,
    /// Last, so that a shutdown which waits for it to be dropped finds the engine released.
    cutoff: Cutoff,
}

#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    #[serde(flatten)]
    head: &'a Head,
    choices: Vec<C>,
    /// A stream that ends with its usage has null here until then.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Usage>>,
    #[serde(flatten)]
    prompt: PromptFields,
}

impl<W: Writer> Reply<W> {
    /// Submits `n` choices for each prompt, or none at all. `writer` is given the index of a choice and of its prompt.
    pub fn start(
        app: &App,
        mut arrival: Arrival,
        mut held: Charge,
        options: &Options,
        prompts: &[Request],
        writer: impl Fn(usize, usize) -> W,
    ) -> ApiResult<Self> {
        let n = options.n();
        let form = if options.stream { Form::Chunk } else { Form::Whole };
        let refused = |error| ApiError::refused(error, W::PROMPT_FIELD);
        size::check(prompts, n, form, app.max_model_len(), W::PROMPT_FIELD)?;
        held.add(n * prompts.iter().map(size::of_choice).sum::<usize>())?;

        let (mut writers, mut events) = (Vec::new(), SelectAll::new());
        for index in 0..prompts.len() * n {
            let mut request = prompts[index / n].clone();
            request.sampling.choice = (index % n) as u32;
            events.push(numbered(index, app.engine.submit(request).map_err(refused)?));
            writers.push(writer(index, index / n));
        }

        arrival.id = options.request_id.clone().unwrap_or(arrival.id);
        let head = Head {
            id: format!("{}-{}", W::ID_PREFIX, arrival.id),
            object: W::object(form),
            created: unix_time(),
            model: app.model_name().to_owned(),
        };
        let meter = Meter::new(arrival, prompts.iter().map(|request| request.prompt.len()).sum());
        let (usage_reports, cutoff) = (options.usage_reports(), app.cutoff.clone());
        Ok(Self { head, form, usage_reports, n, writers, events, meter, held, cutoff })
    }

    pub async fn send(self) -> ApiResult<Response> {
        match self.form {
            Form::Whole => self.send_whole().await,
            Form::Chunk => Ok(self.send_stream()),
        }
    }

    async fn send_whole(mut self) -> ApiResult<Response> {
        while let Some((index, event)) = self.next_event().await? {
            self.meter.note(self.held.add(size::of_event(&event)))?;
            self = self.write(index, event).await?;
        }
        off_workers(move || {
            let (choices, prompts): (_, Vec<_>) =
                self.writers.iter_mut().map(|writer| writer.take(Form::Whole)).unzip();
            let prompt = prompts.into_iter().next().unwrap_or_default();
            let usage = Some(Some(self.meter.usage));
            // From here on the request is charged for the reply's text instead.
            self.held = self.held.another();
            self.meter.note(self.held.json(&Envelope { head: &self.head, choices, usage, prompt }))
        })
        .await
    }

    async fn write(mut self, index: usize, event: Event) -> ApiResult<Self> {
        let is_long = is_long(&event);
        let write = move || {
            self.writers[index].write(event);
            Ok(self)
        };
        if is_long { off_workers(write).await } else { write() }
    }

    /// The next event of any choice, counted.
    async fn next_event(&mut self) -> ApiResult<Option<(usize, Event)>> {
        let Some((index, event)) = self.events.next().await else {
            self.meter.finish();
            return Ok(None);
        };
        let event = self.meter.note(succeeded(event))?;
        match &event {
            // A prompt counts once, however many choices it has.
            Event::Prompt(report) if index % self.n == 0 => self.meter.count_cached(report.cached),
            Event::Token(_) if self.writers[index].wants_tokens() => self.meter.count_token(),
            _ => {}
        }
        Ok(Some((index, event)))
    }
}

fn succeeded(event: Result<Event, EngineError>) -> ApiResult<Event> {
    match event? {
        Event::Token(Token { finish: Some(Finish::GrammarFailed(error)), .. }) => {
            Err(ApiError::new(StatusCode::BAD_REQUEST, error))
        }
        event => Ok(event),
    }
}

/// A scored prompt takes too long to write on an async worker.
fn is_long(event: &Event) -> bool {
    matches!(event, Event::Prompt(report) if report.logprobs.is_some())
}

fn numbered(index: usize, generation: Generation) -> BoxStream<'static, (usize, Result<Event, EngineError>)> {
    unfold(generation, move |mut generation| async move { Some(((index, generation.next().await?), generation)) })
        .boxed()
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
