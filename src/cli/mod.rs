//! The `geminga` command: its arguments, its output and its exit codes.

mod admin;
mod bench;
mod config;
mod consume;
mod credentials;
mod doctor;
mod examples;
mod filter;
mod input;
mod join;
mod lines;
mod output;
mod position;
mod printer;
mod produce;
mod serve;
mod storage;
mod tokens;
mod top;
mod tune;

use std::ffi::OsString;
use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, Client, ErrorCode};
use crate::model::Refusal;
use crate::model::error::quoted;
use crate::model::units::parse_duration;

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

/// How a client command reaches the broker.
#[derive(Args, Clone)]
#[command(next_help_heading = "Broker")]
struct Endpoints {
    /// The broker's native port, with geminga+tls:// for TLS
    #[arg(long, global = true, env = "GEMINGA_URL", default_value = DEFAULT_URL)]
    url: String,
    /// The broker's admin port
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "GEMINGA_ADMIN_URL",
        default_value = DEFAULT_ADMIN_URL
    )]
    admin_url: String,
    /// How long to keep trying while the broker is away
    #[arg(long, global = true, value_name = "DURATION", env = "GEMINGA_TIMEOUT", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    credentials: credentials::Credentials,
}

const DEFAULT_URL: &str = "geminga://127.0.0.1:6640";
const DEFAULT_ADMIN_URL: &str = "http://127.0.0.1:8080";

/// Refuses to fall back on this machine's broker when the other URL names another machine's.
fn check_same_host((used, default, flag): (&str, &str, &str), other: &str) -> Result<(), Failure> {
    let host = other.split_once("://").map_or(other, |(_, rest)| rest);
    if used == default
        && !["127.", "localhost", "[::1]", "0.0.0.0"].iter().any(|local| host.starts_with(local))
    {
        return Err(Failure::usage(format!(
            "this command uses {flag}, which is not set, and not {}",
            quoted(other)
        )));
    }
    Ok(())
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

/// Does what must be done before exiting, unless another signal comes. `doubt` is what that leaves open.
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

impl Endpoints {
    async fn connect(&self) -> Result<Client, Failure> {
        check_same_host((&self.url, DEFAULT_URL, "--url"), &self.admin_url)?;
        let connecting = Client::connect_with(
            &self.url,
            self.credentials.client_options(&self.url)?.timeout(self.timeout),
        );
        Ok(patiently(connecting, || self.say_waiting(&self.url)).await?)
    }

    fn say_waiting(&self, url: &str) {
        let timeout = humantime::format_duration(self.timeout);
        output::note(format_args!(
            "waiting up to {timeout} for a broker at {url} (start one with `geminga serve`)"
        ));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Failed = 1,
    Usage = 2,
    Unreachable = 3,
}

#[derive(Debug)]
struct Failure {
    exit: Exit,
    /// Empty if it has been said already.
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
    let mut command = examples::add(Arguments::command());
    let parsed = command
        .try_get_matches_from_mut(arguments)
        .and_then(|mut matches| Arguments::from_arg_matches_mut(&mut matches));
    let outcome = match parsed.unwrap_or_else(|error| error.exit()).command {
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

fn block_on(command: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    crate::runtime::host::tune_allocator();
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
    let (mut terminate, mut interrupt) =
        (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    Ok(Box::pin(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }))
}
