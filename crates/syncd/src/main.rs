//! `syncd`: the sync server, its operator's commands, and a device for the command line.

mod arguments;
mod device;
mod exit;
mod output;
mod server;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use output::Output;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  syncd serve
  syncd device ana.db init --server http://127.0.0.1:4680 --space demo \\
      --token \"$(syncd token --user ana --space demo)\"
  syncd device ana.db create task '{\"title\": \"Buy milk\"}'
  syncd device ana.db sync

Exit codes:
  0  done
  1  failed, or not found
  2  wrong usage
  3  the server was not reached; nothing is lost
  4  sign-in needed, or the token does not fit this file or space
  5  synced, but some writes became undelivered";

/// An offline-first sync server, and a device for the command line.
#[derive(Parser)]
#[command(name = "syncd", version, after_help = EXAMPLES)]
struct Cli {
    /// Print one JSON object a line, and nothing else
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    location: server::Location,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Server(server::Command),
    /// Read, write and sync a device's file. Only `sync` uses the network
    Device(device::Args),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn parse() -> Result<Cli, clap::Error> {
    // The server's options are global, and mean nothing to a device.
    let mut command = Cli::command();
    command.build();
    let hide = |it: clap::Command| {
        it.mut_args(|it| if it.get_help_heading().is_some() { it.hide(true) } else { it })
    };
    let command = command.mut_subcommand("device", |device| hide(device).mut_subcommands(hide));
    Cli::from_arg_matches(&command.try_get_matches()?)
}

fn main() -> ExitCode {
    let cli = parse().unwrap_or_else(|mut error| {
        if error.kind() == ErrorKind::InvalidSubcommand {
            let tip = "a device's commands come after its file, as in `syncd device ana.db sync`";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error.exit()
    });
    let mut output = Output::new(cli.json);
    let result = match cli.command {
        Command::Server(command) => server::run(command, &cli.location, &mut output),
        Command::Device(args) => device::run(args, &mut output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "syncd", &mut script);
            output.line(String::from_utf8_lossy(&script))
        }
    };
    exit::report(result.and(output.flush()))
}
