//! What differs by target: threads, the network, the clock, and opening a database.

mod defaults;
#[cfg(not(target_family = "wasm"))]
mod native;
mod one_connection;

#[cfg(not(target_family = "wasm"))]
pub use native::*;
