//! Accepts connections, with timeouts so that a slow client cannot keep one open indefinitely.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio_io_timeout::TimeoutStream;

/// After a restart every device connects at once. With the usual queue of 128, the system would
/// drop or reset some of them.
const BACKLOG: u32 = 4096;

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this would let another program take the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// How long open requests may take to finish once the server is told to stop.
const GRACE: Duration = Duration::from_secs(10);

/// A client has `timeout` to send a request's head, and to read each part of a response.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    timeout: Duration,
    stop: impl Future<Output = ()>,
) {
    let (mut http, open, mut stop) = (http1::Builder::new(), GracefulShutdown::new(), pin!(stop));
    http.timer(TokioTimer::new()).header_read_timeout(timeout);
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut stop => break,
        };
        // A response's last packet must not wait for the acknowledgement of the one before it.
        _ = stream.set_nodelay(true);
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(timeout));
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service)));
    }
    drop(listener);
    _ = tokio::time::timeout(GRACE, open.shutdown()).await;
}
