//! The flags that set limits, which are the same at every level, and the table of those in force.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use reqwest::Method;
use serde_json::{Value, json};

use super::Report;
use super::http::Api;
use crate::catalog::{LimitChanges, change_limits};
use crate::cli::Failure;
use crate::cli::output::table;

use crate::quota::{Bound, Level, Limit, Limits, QuotaAction, Unit};

const ACTION: &str = "backlog-action";

#[derive(Default)]
pub struct LimitFlags {
    changes: LimitChanges,
    has_lone_action: bool,
}

/// Parses a limit's value. `None` means that the limit is to be unset.
fn parse(limit: Limit, text: &str) -> Result<Option<Bound>, String> {
    let text = text.trim();
    if ["inherit", "unset"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    limit.parse(text).map(Some)
}

impl Args for LimitFlags {
    fn augment_args(command: Command) -> Command {
        let policies = "Limits for each partition, where the narrowest level decides (`unlimited` lifts one, `inherit` unsets it)";
        let flag = |limit: &Limit| {
            let limit = *limit;
            let value = match limit.unit() {
                Unit::Count(_) | Unit::MessagesPerSecond => "N",
                Unit::Bytes | Unit::BytesPerSecond => "SIZE",
                Unit::Millis => "DURATION",
            };
            Arg::new(limit.name())
                .long(limit.name())
                .value_name(value)
                .allow_negative_numbers(true)
                .value_parser(move |text: &str| parse(limit, text))
                .help(limit.meaning())
                .hide_short_help(!limit.is_total() && !limit.is_backlog())
                .help_heading(if limit.is_total() {
                    "Limits on the total, over all topics and cores (`unlimited` unsets one)"
                } else {
                    policies
                })
        };
        let actions =
            PossibleValuesParser::new(QuotaAction::ALL.map(QuotaAction::name)).map(|name| {
                QuotaAction::ALL
                    .into_iter()
                    .find(|action| action.name().eq_ignore_ascii_case(&name))
                    .expect("it is a possible value")
            });
        let action = Arg::new(ACTION)
            .long(ACTION)
            .value_name("ACTION")
            .value_parser(actions)
            .help_heading(policies);
        command.args(Limit::ALL.iter().map(flag)).arg(action.help(
            "What the backlog limits given with it do when they are reached [default: reject]",
        ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LimitFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let action = matches.get_one::<QuotaAction>(ACTION).copied();
        let given = Limit::ALL.iter().filter_map(|limit| {
            let bound = *matches.get_one::<Option<Bound>>(limit.name())?;
            Some((
                *limit,
                bound.map(|bound| Bound {
                    action: action.filter(|_| limit.is_backlog()).or(bound.action),
                    ..bound
                }),
            ))
        });
        let changes: LimitChanges = given.collect();
        let has_lone_action =
            action.is_some() && !changes.iter().any(|(limit, _)| limit.is_backlog());
        Ok(Self { changes, has_lone_action })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl LimitFlags {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && !self.has_lone_action
    }

    pub fn limits_storage(&self) -> bool {
        self.changes.iter().any(|(limit, _)| limit.is_backlog() || *limit == Limit::Storage)
    }

    /// Refuses what the broker would refuse, before anything is changed. Returns the limits in the
    /// API's form.
    pub(super) fn checked(&self, level: &Level) -> Result<Value, Failure> {
        if self.has_lone_action {
            return Err(Failure::usage(
                "--backlog-action goes with --backlog-quota or --backlog-age",
            ));
        }
        change_limits(&mut Limits::new(), level, self.changes.clone()).map_err(Failure::usage)?;
        Ok(self.changes.iter().map(|(limit, bound)| (limit.name(), json!(bound))).collect())
    }
}

/// `limits` is from [`LimitFlags::checked`].
pub(super) fn set(api: &Api, path: &str, limits: &Value) -> Result<(), Failure> {
    if limits.as_object().is_some_and(|limits| !limits.is_empty()) {
        api.call(Method::POST, &format!("{path}/limits"), limits)?;
    }
    Ok(())
}

/// Adds the limits in force at `path`, each with the level that has set it.
pub(super) fn describe(api: &Api, path: &str, mut report: Report) -> Result<Report, Failure> {
    let mut answer = api.get(&format!("{path}/limits"))?;
    let mut rows = vec![["LIMIT", "VALUE", "SET ON", "IN USE"].map(String::from).to_vec()];
    for row in answer["limits"].as_array().into_iter().flatten() {
        let text = |field: &str| row[field].as_str().unwrap_or_default().to_owned();
        let used = Limit::named(&text("name"))
            .zip(row["used"].as_u64())
            .map(|(limit, used)| limit.format_amount(used));
        rows.push(vec![
            text("name"),
            text("text"),
            format!("the {}", text("level")),
            used.unwrap_or_default(),
        ]);
    }
    report.text +=
        &format!("\n\n{}", if rows.len() > 1 { table(&rows) } else { "No limits are set.".into() });
    report.json["limits"] = answer["limits"].take();
    report.json["used"] = answer["used"].take();
    Ok(report)
}
