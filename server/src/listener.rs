//! The listening socket, and the settings of each connection.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_io_timeout::TimeoutWriter;

/// A load generator opens all its connections at once, and one that finds the backlog full loses a second.
const BACKLOG: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Listener {
    socket: TcpListener,
    stall_timeout: Duration,
}

impl Listener {
    /// Listens on the first of the host's addresses that can be bound. A connection that takes no byte of its reply for
    /// `stall_timeout` is closed.
    pub async fn bind(host: &str, port: u16, stall_timeout: Duration) -> io::Result<Self> {
        let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in tokio::net::lookup_host((host, port)).await? {
            bound = bound.or_else(|_| listen(address));
        }
        Ok(Self { socket: bound?, stall_timeout })
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // On Unix this lets a restarted server have its port back; on Windows it would let two share one.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl axum::serve::Listener for Listener {
    type Io = Pin<Box<TimeoutWriter<TcpStream>>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        let (connection, address) = axum::serve::Listener::accept(&mut self.socket).await;
        // Nagle's algorithm would hold a token back until the one before it is acknowledged.
        if let Err(error) = connection.set_nodelay(true) {
            tracing::debug!("cannot set TCP_NODELAY: {error}");
        }
        let mut connection = TimeoutWriter::new(connection);
        connection.set_timeout(Some(self.stall_timeout));
        (Box::pin(connection), address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
