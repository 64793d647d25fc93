//! Real `syncd` processes, files and sockets.

mod app;
mod bad_input;
mod configuration;
mod files;
mod harness;
mod limits;
mod load;
mod network;
mod operator;
mod outbox;
mod provider;
mod reading;
mod readme;
mod releases;
mod rules;
mod safety;
mod story;
