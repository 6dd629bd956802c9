//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

use crate::app::App;
use crate::body::with_fields;
use crate::conversation::Conversation;
use crate::error::{ApiError, ApiResult};
use crate::options::refuse_unsupported;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

pub(super) async fn tokenize(State(app): State<Arc<App>>, body: Body) -> ApiResult<Response> {
    with_fields(app, body, |app, fields| {
        refuse_unsupported(fields)?;
        let tokens = match (fields.get::<String>("prompt")?, fields.has("messages")) {
            (Some(text), false) => app.encode("prompt", &text, fields.get("add_special_tokens")?.unwrap_or(true))?,
            (None, true) => Conversation::prompt(app, fields)?.ids,
            _ => return Err(ApiError::invalid("prompt", "give either `prompt` or `messages`")),
        };
        let vocabulary = app.model().tokenizer.inner();
        let token_strs = (fields.get("return_token_strs")? == Some(true))
            .then(|| tokens.iter().map(|&id| vocabulary.id_to_token(id).unwrap_or_default()).collect());
        let max_model_len = app.engine.info().max_model_len;
        Ok(Json(Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }).into_response())
    })
    .await
}

pub(super) async fn detokenize(State(app): State<Arc<App>>, body: Body) -> ApiResult<Response> {
    with_fields(app, body, |app, fields| {
        let text = app.decode("tokens", &fields.require::<Vec<u32>>("tokens")?)?;
        Ok(Json(json!({"prompt": text})).into_response())
    })
    .await
}
