//! The `geminga` command: its arguments, its output and its exit codes. Client commands reach a
//! broker only through the public client and the admin API.

mod admin;
mod bench;
mod config;
mod consume;
mod credentials;
mod doctor;
mod endpoints;
mod examples;
mod filter;
mod initial_admin;
mod input;
mod join;
mod lines;
mod migrate;
mod output;
mod placement;
mod position;
mod printer;
mod produce;
mod recover;
mod serve;
mod storage;
mod stored_policies;
mod tokens;
mod top;
mod tune;

use std::ffi::OsString;
use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, ErrorCode};
use crate::types::Refusal;
use crate::types::secrets::redact;
use endpoints::Endpoints;

/// A durable message broker.
#[derive(Parser)]
#[command(
    name = "geminga",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  geminga serve
  echo hello | geminga produce demo
  geminga consume demo --from earliest --count 1

Exit codes: 0 done, 1 refused or failed, 2 bad arguments or configuration, 3 broker out of reach."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(Box<config::Flags>),
    Produce(produce::Arguments),
    Consume(consume::Arguments),
    Bench(bench::Arguments),
    #[command(flatten)]
    Admin(admin::Command),
    Tokens(tokens::Arguments),
    /// Bring the setup and the subscriptions' positions from a Pulsar cluster
    #[command(subcommand)]
    Migrate(migrate::Action),
    Top(top::Arguments),
    Doctor(Box<doctor::Arguments>),
    Tune(Box<tune::Arguments>),
    /// Check the broker's settings, or show those that would be in force
    #[command(subcommand)]
    Config(Box<config::show::Action>),
    /// Print a script that completes commands and flags in a shell
    Completions {
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Storage(storage::Command),
}

/// Waits for `work`, and calls `explain` if that takes a while.
async fn patiently<T>(work: impl Future<Output = T>, explain: impl FnOnce()) -> T {
    tokio::pin!(work);
    if let Ok(outcome) = tokio::time::timeout(PATIENCE, &mut work).await {
        return outcome;
    }
    explain();
    work.await
}

/// Finishes the work that must precede an exit, unless another signal arrives. `doubt` tells the
/// user what an interruption leaves uncertain.
async fn finish(
    work: impl Future<Output = Result<(), Failure>>,
    doubt: &str,
) -> Result<(), Failure> {
    let stop = stop_signal()?;
    tokio::select! {
    outcome = patiently(work, || output::note("waiting for the broker before exiting; Ctrl-C gives up")) => outcome,
    () = stop => Err(Failure { exit: Exit::Unreachable, message: format!("interrupted; {doubt}") }),
    }
}

/// After this long without an answer, say what we are waiting for.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Failed = 1,
    Usage = 2,
    Unreachable = 3,
}

/// A command's error, with the exit code for the process.
#[derive(Debug)]
struct Failure {
    exit: Exit,
    /// The error to print, which is empty if it has already been reported.
    message: String,
}

impl Failure {
    fn failed(message: impl fmt::Display) -> Self {
        Self { exit: Exit::Failed, message: message.to_string() }
    }

    fn usage(message: impl fmt::Display) -> Self {
        Self { exit: Exit::Usage, message: message.to_string() }
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Self {
        let away = matches!(error.code(), ErrorCode::Unavailable | ErrorCode::OutcomeUnknown);
        Self {
            exit: if away { Exit::Unreachable } else { Exit::Failed },
            message: error.to_string(),
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::failed(refusal)
    }
}

/// Runs the command line, whose first word is the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    crate::runtime::files::keep_new_files_private();
    let mut command = examples::add(Arguments::command());
    let parsed = command
        .try_get_matches_from_mut(arguments)
        .and_then(|mut matches| Arguments::from_arg_matches_mut(&mut matches));
    let outcome = match parsed.unwrap_or_else(|error| exit_with(&error)).command {
        Command::Top(arguments) => block_on(top::run(arguments)),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Config(action) => config::show::run(*action),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "geminga", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())
        }
        Command::Serve(flags) => serve::run(&flags),
        Command::Produce(arguments) => block_on(produce::run(arguments)),
        Command::Consume(arguments) => block_on(consume::run(arguments)),
        Command::Bench(arguments) => block_on(bench::run(arguments)),
        Command::Admin(command) => admin::run(command),
        Command::Tokens(arguments) => tokens::run(arguments),
        Command::Migrate(action) => migrate::run(&action),
        Command::Storage(command) => storage::run(command),
    };
    outcome.map_or_else(
        |failure| {
            if !failure.message.is_empty() {
                output::note(format_args!("error: {}", failure.message));
            }
            ExitCode::from(failure.exit as u8)
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Exits with a parser error, redacted because such errors repeat the argument, which may be a
/// secret.
fn exit_with(error: &clap::Error) -> ! {
    let text = error.to_string();
    if !error.use_stderr() || redact(&text) == text {
        error.exit()
    }
    output::note(text.trim_end());
    std::process::exit(error.exit_code())
}

fn block_on<T>(command: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    crate::runtime::allocator::tune();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Failure::failed)?;
    let outcome = runtime.block_on(command);
    // A thread may be stuck on standard input or output, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Catches SIGTERM and Ctrl-C from now on. The future ends at the first of them.
fn stop_signal() -> Result<impl Future<Output = ()> + Unpin + use<>, Failure> {
    let catch = |kind| {
        signal(kind).map_err(|error| Failure::failed(format!("cannot catch signals: {error}")))
    };
    let mut terminate = catch(SignalKind::terminate())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }))
}
