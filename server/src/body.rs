//! A request's JSON body, from which each part of the server reads the fields that it knows.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::value::RawValue;

use crate::app::{App, off_workers};
use crate::error::{ApiError, ApiResult};
use crate::limits::BODY_BYTES;

/// Many clients read no reply until they have sent everything, so this much of an oversized body is read and dropped.
const DRAINED_BYTES: usize = 8 * BODY_BYTES;

/// The fields of a JSON object that are not null, still unparsed.
pub(crate) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    fn parse(bytes: &'a [u8]) -> ApiResult<Self> {
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes).map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a valid JSON object: {error}"))
        })?;
        fields.retain(|_, value| value.get() != "null");
        Ok(Self(fields))
    }

    /// Reads the fields that `T` has, and passes over the rest.
    pub fn read<T: DeserializeOwned>(&self) -> ApiResult<T> {
        let fields = MapDeserializer::new(self.0.iter().map(|(name, value)| (name.as_str(), *value)));
        serde_path_to_error::deserialize(fields).map_err(|error| described(&error.path().to_string(), error.inner()))
    }

    /// Reads one field, if it is there.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> ApiResult<Option<T>> {
        self.0.get(name).map(|&value| T::deserialize(value).map_err(|error| described(name, &error))).transpose()
    }

    /// Reads a field that must be there.
    pub fn require<T: DeserializeOwned>(&self, name: &str) -> ApiResult<T> {
        self.get(name)?.ok_or_else(|| ApiError::invalid(name, "this field is required"))
    }

    /// The bytes that a field takes in the body.
    pub fn size(&self, name: &str) -> usize {
        self.0.get(name).map_or(0, |value| value.get().len())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}

/// Receives the body, checks the model that it names, and runs `work` on its fields off the async workers.
pub(crate) async fn with_fields<T: Send + 'static>(
    app: Arc<App>,
    body: axum::body::Body,
    work: impl FnOnce(&App, &Fields<'_>) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let bytes = receive(body).await?;
    off_workers(move || {
        let fields = Fields::parse(&bytes)?;
        app.check_model(&fields.get::<String>("model")?.unwrap_or_default())?;
        work(&app, &fields)
    })
    .await
}

async fn receive(body: axum::body::Body) -> ApiResult<Vec<u8>> {
    let mut frames = body.into_data_stream();
    let (mut bytes, mut received) = (Vec::new(), 0);
    while received <= DRAINED_BYTES
        && let Some(frame) = frames.next().await
    {
        let frame = frame.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("broken body: {error}")))?;
        received += frame.len();
        if received <= BODY_BYTES {
            bytes.extend_from_slice(&frame);
        }
    }
    if received > BODY_BYTES {
        let message = format!("the body is over the limit of {} MiB", BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(bytes)
}

/// Leaves out serde's line and column, which count from the field's start and would mislead.
fn described(path: &str, error: &serde_json::Error) -> ApiError {
    let text = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    ApiError::invalid(path, text.strip_suffix(&position).unwrap_or(&text))
}
