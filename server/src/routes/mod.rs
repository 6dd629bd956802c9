//! The table of routes.

mod chat;
mod completions;
mod status;
mod tokenize;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};

use crate::access::{self, ApiKey};
use crate::app::App;
use crate::error::ApiError;

pub(crate) fn router(app: Arc<App>, keys: Vec<ApiKey>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/completions", post(completions::complete))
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
        .with_state(app)
        .layer(from_fn_with_state(Arc::from(keys), access::authorize))
        .layer(from_fn(access::identify))
}

async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!("there is no route {}; a client's base URL should end in /v1", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
