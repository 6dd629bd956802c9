//! From the engine's events to an HTTP reply, streamed or whole.

mod chat;
mod text;
mod writer;

use std::time::SystemTime;

use axum::Json;
use axum::http::StatusCode;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use rekindle_engine::{EngineError, Event, Finish, Generation, Request, Token};
use serde::Serialize;

use crate::access::Arrival;
use crate::app::{App, off_workers};
use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::options::{Options, UsageReports};
use crate::usage::{Meter, Outcome, Usage};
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
        options: &Options,
        prompts: &[Request],
        writer: impl Fn(usize, usize) -> W,
    ) -> ApiResult<Self> {
        let n = options.n();
        let refused = |error| ApiError::refused(error, W::PROMPT_FIELD);
        limits::PROMPT_LOGPROBS.check("prompt_logprobs", n * prompts.iter().map(prompt_logprobs).sum::<usize>())?;

        let (mut writers, mut events) = (Vec::new(), SelectAll::new());
        for index in 0..prompts.len() * n {
            let mut request = prompts[index / n].clone();
            request.sampling.choice = (index % n) as u32;
            events.push(numbered(index, app.engine.submit(request).map_err(refused)?));
            writers.push(writer(index, index / n));
        }

        let form = if options.stream { Form::Chunk } else { Form::Whole };
        arrival.id = options.request_id.clone().unwrap_or(arrival.id);
        let head = Head {
            id: format!("{}-{}", W::ID_PREFIX, arrival.id),
            object: W::object(form),
            created: unix_time(),
            model: app.model_name().to_owned(),
        };
        let meter = Meter::new(arrival, prompts.iter().map(|request| request.prompt.len()).sum());
        Ok(Self { head, form, usage_reports: options.usage_reports(), n, writers, events, meter })
    }

    pub async fn send(self) -> ApiResult<Response> {
        match self.form {
            Form::Whole => self.send_whole().await,
            Form::Chunk => Ok(self.send_stream()),
        }
    }

    async fn send_whole(mut self) -> ApiResult<Response> {
        let mut events = Vec::new();
        while let Some(event) = self.next_event().await? {
            events.push(event);
        }
        off_workers(move || {
            for (index, event) in events {
                self.writers[index].write(event);
            }
            let (choices, prompts): (_, Vec<_>) =
                self.writers.iter_mut().map(|writer| writer.take(Form::Whole)).unzip();
            let prompt = prompts.into_iter().next().unwrap_or_default();
            let usage = Some(Some(self.meter.usage));
            Ok(Json(Envelope { head: &self.head, choices, usage, prompt }).into_response())
        })
        .await
    }

    /// The connection pulls the chunks, so the events of a slow reader wait in their channel and hold up nobody.
    fn send_stream(self) -> Response {
        let chunks = stream::unfold(Some(self), |reply| async move {
            Some(reply?.next_chunk().await.unwrap_or_else(|error| (Some(chunk(&error.to_json())), None)))
        });
        let done = stream::once(async { Ok(sse::Event::default().data("[DONE]")) });
        Sse::new(chunks.filter_map(std::future::ready).chain(done)).into_response()
    }

    /// The chunk that the next event makes, if it makes one, and the reply again unless it has ended.
    async fn next_chunk(mut self) -> ApiResult<(Option<Chunk>, Option<Self>)> {
        let Some((index, event)) = self.next_event().await? else {
            let usage = Some(Some(self.meter.usage));
            let last = Envelope::<()> { head: &self.head, choices: Vec::new(), usage, prompt: PromptFields::default() };
            return Ok(((self.usage_reports != UsageReports::Never).then(|| chunk(&last)), None));
        };
        let is_long = matches!(&event, Event::Prompt(report) if report.logprobs.is_some());
        let write = move || Ok((self.write_chunk(index, event), Some(self)));
        if is_long { off_workers(write).await } else { write() }
    }

    fn write_chunk(&mut self, index: usize, event: Event) -> Option<Chunk> {
        let writer = &mut self.writers[index];
        writer.write(event);
        let (choice, prompt) = writer.has_news().then(|| writer.take(Form::Chunk))?;
        let usage = match self.usage_reports {
            UsageReports::Never => None,
            UsageReports::LastChunk => Some(None),
            UsageReports::EveryChunk => Some(Some(self.meter.usage)),
        };
        Some(chunk(&Envelope { head: &self.head, choices: vec![choice], usage, prompt }))
    }

    /// The next event of any choice, counted.
    async fn next_event(&mut self) -> ApiResult<Option<(usize, Event)>> {
        let Some((index, event)) = self.events.next().await else {
            self.meter.outcome = Outcome::Finished;
            return Ok(None);
        };
        let event = succeeded(event).inspect_err(|_| self.meter.outcome = Outcome::Failed)?;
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

type Chunk = Result<sse::Event, axum::Error>;

fn chunk(data: &impl Serialize) -> Chunk {
    sse::Event::default().json_data(data)
}

fn numbered(index: usize, generation: Generation) -> BoxStream<'static, (usize, Result<Event, EngineError>)> {
    stream::unfold(
        generation,
        move |mut generation| async move { Some(((index, generation.next().await?), generation)) },
    )
    .boxed()
}

/// How many logprobs the engine will report for the request's prompt.
fn prompt_logprobs(request: &Request) -> usize {
    request.report.prompt_logprobs.map_or(0, |alternatives| request.prompt.len() * (alternatives + 1))
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
