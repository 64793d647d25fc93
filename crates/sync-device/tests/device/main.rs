//! Devices against a real engine, with the test controlling the network and the clocks.

mod account;
mod ahead;
mod deletes;
mod editing;
mod facade;
mod file;
mod harness;
mod interrupted;
mod migration;
mod one_connection;
mod outcomes;
mod overlay;
mod queue;
mod replica;
mod resets;
mod restores;
mod search;
mod sql;
mod sql_model;
mod sql_names;
mod syncing;
mod tables;
mod unseen;
