//! A TCP proxy on loopback for injecting network faults.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

/// The direction of traffic through the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the client to the server.
    Up,
    /// From the server to the client.
    Down,
}

/// The action that the proxy takes on received bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Forward the bytes.
    Forward,
    /// Drop the bytes and leave the connection open.
    Swallow,
    /// Drop the bytes and close the connection at both ends.
    Cut,
}

type Rule = Box<dyn FnMut(Way, &[u8]) -> Fate + Send>;

/// A proxy between a client and a loopback port. It stops accepting connections when it is dropped.
pub struct Proxy {
    address: SocketAddr,
    rule: Arc<Mutex<Rule>>,
    closed: Arc<AtomicBool>,
}

impl Proxy {
    /// Starts a proxy that forwards all traffic to `port`.
    pub fn to(port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_, _| Fate::Forward)));
        let proxy =
            Self { address: listener.local_addr()?, rule: rule.clone(), closed: Arc::default() };
        let closed = proxy.closed.clone();
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !closed.load(Ordering::SeqCst))
            {
                // If the server is down, the client sees its connection close.
                _ = link(client, port, &rule);
            }
        });
        Ok(proxy)
    }

    /// Returns the port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// Sets `rule`, which decides the action for the bytes of each subsequent read.
    pub fn set(&self, rule: impl FnMut(Way, &[u8]) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap_or_else(PoisonError::into_inner) = Box::new(rule);
    }

    /// Forwards everything again.
    pub fn heal(&self) {
        self.set(|_, _| Fate::Forward);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        // Connecting wakes the thread that is blocked in `accept`.
        _ = TcpStream::connect(self.address);
    }
}

fn link(client: TcpStream, port: u16, rule: &Arc<Mutex<Rule>>) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    for (way, from, to) in [(Way::Up, &client, &server), (Way::Down, &server, &client)] {
        let (mut from, mut to, rule) = (from.try_clone()?, to.try_clone()?, rule.clone());
        to.set_nodelay(true)?;
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(read @ 1..) = from.read(&mut buffer) {
                let fate =
                    rule.lock().unwrap_or_else(PoisonError::into_inner)(way, &buffer[..read]);
                if fate == Fate::Cut
                    || (fate == Fate::Forward && to.write_all(&buffer[..read]).is_err())
                {
                    break;
                }
            }
            [from, to].iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        });
    }
    Ok(())
}
