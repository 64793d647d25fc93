//! The plain REST backend: `PUT /films/{film}/{state}`. It keeps no receipts.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::{Receiver, channel};

use tiny_http::{Response, Server};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// An address on loopback at which nothing listens yet.
pub struct Backend(SocketAddr);

pub struct Running(Receiver<String>);

impl Backend {
    pub fn reserve() -> Result<Self, Error> {
        Ok(Self(TcpListener::bind("127.0.0.1:0")?.local_addr()?))
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.0)
    }

    /// `loses` says, for the number of a request, whether a gateway loses the answer.
    pub fn start(&self, loses: fn(usize) -> bool) -> Result<Running, Error> {
        let (server, (changed, changes)) = (Server::http(self.0)?, channel());
        std::thread::spawn(move || {
            let mut states = HashMap::new();
            for (number, mut request) in server.incoming_requests().enumerate() {
                let (path, body) = (
                    request.url().to_owned(),
                    std::io::read_to_string(request.as_reader()).unwrap_or_default(),
                );
                let known = path.starts_with("/films/film-");
                if known && states.insert(path.clone(), body.clone()).as_ref() != Some(&body) {
                    _ = changed.send(format!("{path}={body}"));
                }
                let status = if loses(number) {
                    502
                } else if known {
                    204
                } else {
                    422
                };
                _ = request.respond(Response::empty(status));
            }
        });
        Ok(Running(changes))
    }
}

impl Running {
    /// Each change of state so far, in order.
    pub fn changes(&self) -> Vec<String> {
        self.0.try_iter().collect()
    }
}
