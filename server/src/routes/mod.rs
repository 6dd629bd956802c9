//! The table of routes.

mod chat;
mod completions;
mod status;
mod tokenize;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};

use crate::access::{self, ApiKey, Arrival};
use crate::app::App;
use crate::body::{Fields, with_fields};
use crate::error::{ApiError, ApiResult};
use crate::memory::Charge;
use crate::reply::{Reply, Writer};
use crate::shutdown;

pub(crate) fn router(app: Arc<App>, keys: Vec<ApiKey>) -> Router {
    Router::new()
        .route("/v1/chat/completions", generating(chat::start))
        .route("/v1/completions", generating(completions::start))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/health", get(status::health))
        .route("/version", get(status::version))
        .route("/metrics", get(status::metrics))
        .route("/reset_prefix_cache", post(status::reset_prefix_cache))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(app.cutoff.clone(), shutdown::cut_off))
        .with_state(app)
        .layer(from_fn_with_state(Arc::from(keys), access::authorize))
        .layer(from_fn(access::identify))
}

/// Reads a request and submits it. This blocks.
type Start<W> = fn(&App, &Fields<'_>, Arrival, Charge) -> ApiResult<Reply<W>>;

/// A route that runs `start` off the async workers, and sends the reply that it gives.
fn generating<W: Writer>(start: Start<W>) -> MethodRouter<Arc<App>> {
    post(move |State(app), Extension(arrival), request: Request| async move {
        with_fields(app, request, move |app, fields, held| start(app, fields, arrival, held)).await?.send().await
    })
}

async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; a client's base URL should end in /v1", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
