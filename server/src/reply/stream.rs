//! A reply as server-sent events.
//!
//! A task of its own makes the chunks, at the engine's pace and not the client's. So what a slow client has yet to read
//! is charged to it, and its choices leave the engine's queue when they end.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use rekindle_engine::Event;
use serde::Serialize;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::writer::{Form, PromptFields, Writer};
use super::{Envelope, Reply, is_long};
use crate::blocking::off_workers;
use crate::error::{ApiError, ApiResult};
use crate::options::UsageReports;

const DONE: Bytes = Bytes::from_static(b"data: [DONE]\n\n");

/// A send fails only if the client has left, which the stream's task then learns.
type Chunks = UnboundedSender<Bytes>;

impl<W: Writer> Reply<W> {
    pub(super) fn send_stream(self) -> Response {
        let cutoff = self.cutoff.clone();
        let (chunks, mut unread) = unbounded_channel();
        tokio::spawn(async move {
            tokio::select! {
                () = chunks.closed() => {}
                streamed = cutoff.or(self.stream(&chunks)) => {
                    if let Err(error) = streamed.flatten() {
                        _ = chunks.send(format!("data: {}\n\n", error.to_json()).into());
                    }
                    _ = chunks.send(DONE);
                }
            }
        });
        let body = futures::stream::poll_fn(move |cx| unread.poll_recv(cx).map(|chunk| chunk.map(Ok::<_, Infallible>)));
        ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::from_stream(body)).into_response()
    }

    async fn stream(mut self, chunks: &Chunks) -> ApiResult<()> {
        while let Some((index, event)) = self.next_event().await? {
            let chunk;
            if is_long(&event) {
                (chunk, self) = off_workers(move || Ok((self.chunk_for(index, event), self))).await?;
            } else {
                chunk = self.chunk_for(index, event);
            }
            if let Some(chunk) = self.meter.note(chunk)? {
                _ = chunks.send(chunk);
            }
        }
        if self.usage_reports != UsageReports::Never {
            let usage = Some(Some(self.meter.usage));
            let last = Envelope::<()> { head: &self.head, choices: Vec::new(), usage, prompt: PromptFields::default() };
            _ = chunks.send(self.chunk(&last)?);
        }
        Ok(())
    }

    /// The chunk that the event makes, if it makes one.
    fn chunk_for(&mut self, index: usize, event: Event) -> ApiResult<Option<Bytes>> {
        let writer = &mut self.writers[index];
        writer.write(event);
        if !writer.has_news() {
            return Ok(None);
        }
        let (choice, prompt) = writer.take(Form::Chunk);
        let usage = match self.usage_reports {
            UsageReports::Never => None,
            UsageReports::LastChunk => Some(None),
            UsageReports::EveryChunk => Some(Some(self.meter.usage)),
        };
        self.chunk(&Envelope { head: &self.head, choices: vec![choice], usage, prompt }).map(Some)
    }

    fn chunk(&self, data: &impl Serialize) -> ApiResult<Bytes> {
        let mut chunk = b"data: ".to_vec();
        serde_json::to_writer(&mut chunk, data).map_err(ApiError::internal)?;
        chunk.extend(b"\n\n");
        self.held.outgoing(chunk)
    }
}
