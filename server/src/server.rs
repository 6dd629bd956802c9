//! The listening socket and the server's lifetime.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use rekindle_engine::{Engine, EngineError};
use tokio::net::{TcpListener, TcpSocket};

use crate::access::ApiKey;
use crate::app::App;
use crate::parsers::{ReasoningFormat, ToolCallFormat};
use crate::routes;

/// A load generator opens all its connections at once, and one that finds the backlog full loses a second.
const BACKLOG: u32 = 4096;

/// How long the requests in flight have to report the engine's death to their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Where the server listens, and how it presents the model.
#[derive(Debug, Clone)]
pub struct ServerConfig {
    /// A name or an address.
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    /// The names that requests may call the model by; replies use the first. Empty means the model's own.
    pub served_model_names: Vec<String>,
    /// If there are any, every route but `/health` needs one of them.
    pub api_keys: Vec<ApiKey>,
    /// `None` goes by the chat template.
    pub tool_call_format: Option<ToolCallFormat>,
    /// `None` goes by the chat template.
    pub reasoning_format: Option<ReasoningFormat>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            served_model_names: Vec::new(),
            api_keys: Vec::new(),
            tool_call_format: None,
            reasoning_format: None,
        }
    }
}

/// Why the server could not start, or stopped unasked.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The address is taken, or is not this machine's.
    #[error("cannot listen on {host}:{port}: {cause}; choose another --port or --host")]
    Bind { host: String, port: u16, cause: io::Error },
    /// The socket failed.
    #[error("the listening socket failed: {0}")]
    Socket(io::Error),
    /// The engine died.
    #[error(transparent)]
    Engine(EngineError),
}

/// A bound socket. Binding comes before the model loads, so that a port in use fails at once.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    config: ServerConfig,
}

impl Server {
    /// Takes the address. Connections wait until [`Server::serve`] is called.
    pub async fn bind(config: &ServerConfig) -> Result<Self, ServeError> {
        let failed = |cause| ServeError::Bind { host: config.host.clone(), port: config.port, cause };
        let listener = listen(&config.host, config.port).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        Ok(Self { listener, address, config: config.clone() })
    }

    /// The address that was bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown` resolves and the requests in flight have finished, or until the engine dies.
    pub async fn serve(
        self,
        engine: Engine,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), ServeError> {
        let router = routes::router(Arc::new(App::new(engine.clone(), &self.config)), self.config.api_keys);
        let listener = self.listener.tap_io(|connection| {
            // Nagle's algorithm would hold a token back until the one before it is acknowledged.
            if let Err(error) = connection.set_nodelay(true) {
                tracing::debug!("cannot set TCP_NODELAY: {error}");
            }
        });
        let death = async {
            let error = engine.stopped().await;
            tokio::time::sleep(LAST_WORDS).await;
            error
        };
        tokio::select! {
            result = axum::serve(listener, router).with_graceful_shutdown(shutdown) => result.map_err(ServeError::Socket),
            error = death => Err(ServeError::Engine(error)),
        }
    }
}

/// Listens on the first of the host's addresses that can be bound.
async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in tokio::net::lookup_host((host, port)).await? {
        result = result.or_else(|_| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            // On Unix this lets a restarted server have its port back; on Windows it would let two share one.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        });
    }
    result
}
