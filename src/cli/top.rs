//! `geminga top`: the cores and the busiest topics, live on a terminal and once anywhere else.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use serde_json::{Value, json};

use super::admin::http::Api;
use super::output::{Report, table};
use super::{Endpoints, Failure, choice, stop_signal};
use crate::types::histogram::Histogram;
use crate::types::units::{counted, format_size, format_span, parse_duration};

const SORTS: [&str; 7] = ["busiest", "in", "out", "backlog", "age", "stored", "quota"];
/// The shortest refresh interval that the user can choose.
const LEAST_INTERVAL: Duration = Duration::from_secs(1);
const KEY_POLL: Duration = Duration::from_millis(50);

/// Watch the cores and the busiest topics
///
/// Press s for the next sort order, and q to quit. If the output is not a terminal, the command
/// prints once. Only a super-user sees the cores.
#[derive(Args)]
pub struct Arguments {
    /// The order of the topics
    #[arg(long, default_value = "busiest", value_parser = choice(&SORTS))]
    sort: String,
    /// How many topics to show [default: what fits, or 20]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1000))]
    count: Option<u16>,
    /// The time between refreshes, from 1s to 1m
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Print once, also on a terminal
    #[arg(long)]
    once: bool,
    /// Print once, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|span| (LEAST_INTERVAL..=60 * LEAST_INTERVAL).contains(span))
        .ok_or("it must be from 1s to 1m".into())
}

struct Sample {
    at: Instant,
    overview: Value,
    cores: Value,
}

fn sample(api: &Api, sort: &str, count: u16) -> Result<Sample, Failure> {
    let overview = api.get(&format!("overview?sort={sort}&count={count}"))?;
    let cores =
        if overview["isSuperUser"] == true { api.get("broker-stats/cores")? } else { json!([]) };
    Ok(Sample { at: Instant::now(), overview, cores })
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

/// What each core has done between two samples.
fn cores(before: &Sample, now: &Sample) -> Vec<Value> {
    let seconds = (now.at - before.at).as_secs_f64();
    let one = |(then, core): (&Value, &Value)| {
        let sum = |core: &Value, field: &str| {
            number(&core[field])
                + items(&core["shards"]).iter().map(|shard| number(&shard[field])).sum::<f64>()
        };
        let rate = |field| (sum(core, field) - sum(then, field)).max(0.0) / seconds;
        let spans = |core: &Value, field: &str| {
            items(&core["shards"]).iter().fold(Histogram::default(), |mut all, shard| {
                all += &serde_json::from_value(shard[field].clone()).unwrap_or_default();
                all
            })
        };
        let p99 = |field| spans(core, field).quantile_since(&spans(then, field), 0.99);
        json!({
            "core": core["core"], "cpu": core["cpu"], "connections": core["connections"],
            "load": (rate("busyUs") / 1e6).min(1.0),
            "messagesInPerS": rate("messagesIn"), "messagesOutPerS": rate("messagesOut"), "writtenBytesPerS": rate("writtenBytes"),
            "publishP99Us": p99("publishLatency"), "syncP99Us": p99("syncLatency"),
            "isDiskFull": items(&core["shards"]).iter().any(|shard| shard["isDiskFull"] == true),
        })
    };
    items(&before.cores).iter().zip(items(&now.cores)).map(one).collect()
}

fn report(before: &Sample, now: &Sample, sort: &str) -> Report {
    let (overview, cores) = (&now.overview, cores(before, now));
    let total = &overview["total"];
    let whole = |value: &Value| format!("{:.0}", number(value));
    let size = |value: &Value| format_size(number(value) as u64);
    let span = |value: &Value, unit_s: f64| {
        if number(value) > 0.0 { format_span(number(value) * unit_s) } else { "-".into() }
    };
    let rate = |value: &Value, show: &dyn Fn(&Value) -> String| {
        if overview["hasRates"] == true { show(value) } else { "-".into() }
    };
    let mut text = format!(
        "Geminga {} on {}: {}, {} stored, a backlog of {}\nin {}/s ({}/s), out {}/s ({}/s)",
        overview["version"].as_str().unwrap_or_default(),
        overview["cluster"].as_str().unwrap_or_default(),
        counted(number(&total["topics"]) as u64, "topic"),
        size(&total["storedBytes"]),
        whole(&total["backlog"]),
        rate(&total["messagesInPerS"], &whole),
        rate(&total["bytesInPerS"], &size),
        rate(&total["messagesOutPerS"], &whole),
        rate(&total["bytesOutPerS"], &size),
    );
    let mut add_table = |heading: &str, rows: Vec<Vec<String>>| {
        if !rows.is_empty() {
            text += &format!(
                "\n\n{}",
                table(&[vec![heading.split('|').map(String::from).collect()], rows].concat())
            );
        }
    };
    add_table(
        "CORE|CPU|LOAD|IN/s|OUT/s|DISK/s|ACK p99|SYNC p99|CONNS|",
        cores
            .iter()
            .map(|core| {
                let load = number(&core["load"]);
                vec![
                    whole(&core["core"]),
                    whole(&core["cpu"]),
                    format!(
                        "[{:10}] {:.0}%",
                        "|".repeat((load * 10.0).round() as usize),
                        load * 100.0
                    ),
                    whole(&core["messagesInPerS"]),
                    whole(&core["messagesOutPerS"]),
                    size(&core["writtenBytesPerS"]),
                    span(&core["publishP99Us"], 1e-6),
                    span(&core["syncP99Us"], 1e-6),
                    whole(&core["connections"]),
                    if core["isDiskFull"] == true { "DISK FULL" } else { "" }.into(),
                ]
            })
            .collect(),
    );
    add_table(
        &format!("IN/s|OUT/s|BYTES IN/s|BACKLOG|OLDEST|STORED|TOPIC (by {sort})"),
        items(&overview["rows"])
            .iter()
            .map(|topic| {
                let name = topic["name"].as_str().unwrap_or_default();
                vec![
                    rate(&topic["messagesInPerS"], &whole),
                    rate(&topic["messagesOutPerS"], &whole),
                    rate(&topic["bytesInPerS"], &size),
                    whole(&topic["backlog"]),
                    span(&topic["backlogAgeMs"], 1e-3),
                    size(&topic["storedBytes"]),
                    name.strip_prefix("persistent://")
                        .unwrap_or(name)
                        .replace(char::is_control, "?"),
                ]
            })
            .collect(),
    );
    Report {
        text,
        json: json!({ "cores": cores, "total": total, "topics": overview["rows"], "hasRates": overview["hasRates"] }),
    }
}

/// The terminal, which is put back as it was when this is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )
        .map(|()| screen)
    }

    fn draw(&self, text: &str) -> io::Result<()> {
        let (mut out, (width, height)) = (Vec::new(), terminal::size()?);
        let lines =
            text.lines().take(usize::from(height).saturating_sub(1)).chain(["s: order   q: quit"]);
        for (row, line) in (0..).zip(lines) {
            queue!(out, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            out.extend(line.chars().take(width.into()).collect::<String>().bytes());
        }
        queue!(out, Clear(ClearType::FromCursorDown))?;
        io::stdout().write_all(&out).and_then(|()| io::stdout().flush())
    }

    /// The next key, with Ctrl-C and Escape as `q`.
    async fn key(&self) -> io::Result<char> {
        loop {
            while event::poll(Duration::ZERO)? {
                match event::read()? {
                    Event::Key(key)
                        if key.code == KeyCode::Esc
                            || (key.modifiers == KeyModifiers::CONTROL
                                && key.code == KeyCode::Char('c')) =>
                    {
                        return Ok('q');
                    }
                    Event::Key(key) if let KeyCode::Char(letter @ ('q' | 's')) = key.code => {
                        return Ok(letter);
                    }
                    _ => {}
                }
            }
            tokio::time::sleep(KEY_POLL).await;
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        _ = terminal::disable_raw_mode();
    }
}

pub async fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { sort, count, interval, .. } = &arguments;
    let api = Api::new(&arguments.endpoints)?;
    let mut before = sample(&api, sort, count.unwrap_or(20))?;
    if arguments.once || arguments.json || !io::stdout().is_terminal() {
        std::thread::sleep(*interval);
        return report(&before, &sample(&api, sort, count.unwrap_or(20))?, sort)
            .print(arguments.json);
    }
    let broken = |error| Failure::failed(format!("cannot use the terminal: {error}"));
    let (mut stop, screen) = (stop_signal()?, Screen::enter().map_err(broken)?);
    let mut order = SORTS.iter().position(|name| name == sort).unwrap_or(0);
    let mut pause = LEAST_INTERVAL / 4;
    loop {
        let (api, count) = (api.clone(), count.unwrap_or(terminal::size().map_err(broken)?.1));
        let next = async move {
            tokio::time::sleep(pause).await;
            tokio::task::spawn_blocking(move || sample(&api, SORTS[order], count))
                .await
                .map_err(Failure::failed)?
        };
        tokio::select! {
                    () = &mut stop => return Ok(()),
                    key = screen.key() => match key.map_err(broken)? {
                        'q' => return Ok(()),
                        _ => (order, pause) = ((order + 1) % SORTS.len(), LEAST_INTERVAL / 10),
                    },
                    now = next => {
                        let now = now?;
                        screen.draw(&report(&before, &now, SORTS[order]).text).map_err(broken)?;
        before = now;
        pause = *interval;
                    }
                }
    }
}
