//! The report's table, and its verdict for a pipeline. Pure.

use drain_api::{
    record::label,
    tables::{Column, seconds, table_of},
    totals::Totals,
};
use drain_pod::report::{Check, Row};
use indicatif::HumanBytes;

use crate::text;

/// The exit code of a check that can neither pass nor fail.
pub const UNKNOWN: u8 = 3;

const LEGEND: &str = "\
FAILED: requests that were seen to fail. 3+? means 3 and perhaps more, and ? that none was seen but some may have.
IN DOUBT: refused or dropped connections that may have failed nobody. TIME: a pod's mean time from deletion to end.";

#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub is_wide: bool,
    pub has_namespaces: bool,
}

pub fn draw(rows: &[Row], layout: Layout) -> String {
    let mut parts = vec![table(rows, layout), LEGEND.to_owned()];
    for Row { namespace, workload, advice, command, .. } in rows {
        let Some(advice) = advice else { continue };
        let place = if layout.has_namespaces { format!(" in {namespace}") } else { String::new() };
        let mut part = text::paragraph("", format_args!("{workload}{place}: {advice}."));
        part.extend(command.iter().map(|command| format!("\n{}", text::command(command))));
        parts.push(part);
    }
    parts.join("\n\n")
}

fn table(rows: &[Row], Layout { is_wide, has_namespaces }: Layout) -> String {
    let (count, bytes) = (|count: u64| count.to_string(), |bytes| HumanBytes(bytes).to_string());
    let namespace: &[Column<'_, Row>] = &[("NAMESPACE", &|row| row.namespace.clone())];
    let main: &[Column<'_, Row>] = &[
        ("WORKLOAD", &|row| row.workload.to_string()),
        ("PODS", &|row| count(row.totals.terminations)),
        ("CHECK", &|row| label(row.check)),
        ("FAILED", &|Row { totals: it, .. }| {
            figure(it, it.failed_requests(), it.unknown.failed, count)
        }),
        ("IN DOUBT", &|Row { totals: it, .. }| {
            let sum = it.connections_cut.saturating_add(it.refusals_in_doubt);
            figure(it, sum, it.unknown.connections_cut, count)
        }),
        ("BYTES LOST", &|Row { totals: it, .. }| {
            figure(it, it.bytes_lost, it.unknown.bytes, bytes)
        }),
        ("TIME", &|row| row.totals.mean_ms().map_or("?".to_owned(), seconds)),
    ];
    let wide: &[Column<'_, Row>] = &[
        ("CONNECTIONS CUT", &|Row { totals: it, .. }| {
            figure(it, it.connections_cut, it.unknown.connections_cut, count)
        }),
        ("BYTES SAVED", &|Row { totals: it, .. }| {
            figure(it, it.bytes_saved, it.unknown.bytes, bytes)
        }),
        ("TIME SAVED", &|Row { totals: it, .. }| figure(it, it.saved_ms, it.unknown.time, seconds)),
        ("TIME ADDED", &|Row { totals: it, .. }| figure(it, it.added_ms, it.unknown.time, seconds)),
        ("SIGKILLS", &|row| count(row.totals.sigkills)),
    ];
    let groups = [(namespace, has_namespaces || is_wide), (main, true), (wide, is_wide)];
    let shown =
        groups.into_iter().filter(|&(_, is_shown)| is_shown).flat_map(|(columns, _)| columns);
    table_of(&Vec::from_iter(shown.copied()), rows)
}

/// `unknown` is the number of terminations of which `value` does not tell all.
fn figure(totals: &Totals, value: u64, unknown: u64, text: fn(u64) -> String) -> String {
    match unknown {
        0 => text(value),
        _ if value == 0 && unknown >= totals.terminations => "?".to_owned(),
        _ => format!("{}+?", text(value)),
    }
}

/// What a check finds, and why. `gaps` say why terminations may be missing from `rows`.
pub fn verdict(rows: &[Row], gaps: &[String]) -> (Check, String) {
    let sum = |figure: fn(&Totals) -> u64| {
        rows.iter().map(|row| figure(&row.totals)).fold(0, u64::saturating_add)
    };
    let pods = sum(|totals| totals.terminations);
    let unknown = rows.iter().find(|row| row.check == Check::Unknown).map(
        |Row { workload, doubts, .. }| {
            let why = doubts
                .first()
                .map_or("its lost bytes were not counted".to_owned(), ToString::to_string);
            format!("for {workload}, {why}")
        },
    );
    if rows.iter().any(|row| row.check == Check::Failed) {
        let is_all = gaps.is_empty() && sum(|totals| totals.unknown.failed) == 0;
        let (requests, bytes) = (sum(Totals::failed_requests), sum(|totals| totals.bytes_lost));
        let at_least = if is_all { "" } else { "at least " };
        (
            Check::Failed,
            format!(
                "failed: {at_least}{} failed, with {} lost",
                counted(requests, "request"),
                counted(bytes, "byte")
            ),
        )
    } else if unknown.is_some() || !gaps.is_empty() {
        let reasons = Vec::from_iter(unknown.into_iter().chain(gaps.iter().cloned()));
        (Check::Unknown, format!("unknown: no failure was seen, but {}", reasons.join("; and ")))
    } else {
        (Check::Clean, format!("clean: {} ended, and no client failed", counted(pods, "pod")))
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn exit_code(check: Check) -> u8 {
    match check {
        Check::Clean => 0,
        Check::Failed => 1,
        Check::Unknown => UNKNOWN,
    }
}

#[cfg(test)]
mod tests {
    use drain_pod::report::Report;
    use serde_json::{Value, json};

    use super::*;

    fn rows(terminations: &[Value]) -> Vec<Row> {
        let mut report = Report::default();
        for fields in terminations {
            let mut all = json!({
                "namespace": "shop", "kind": "Deployment", "workload": "web", "outcome": "idle", "bytesLost": 0,
                "bytesSaved": 0, "endedAtMs": 0, "requestsCut": 0, "connectionsRefused": 0, "connectionsCut": 0, "doubts": [],
            });
            all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            report.add(serde_json::from_value(all).unwrap());
        }
        report.rows(None)
    }

    fn unmeasured() -> Value {
        json!({"requestsCut": null, "connectionsCut": null, "bytesUnknown": true, "doubts": null})
    }

    fn in_doubt(refused: u64) -> Value {
        json!({"connectionsCut": 8, "refusalsInDoubt": 1, "connectionsRefused": refused, "doubts": [{"why": "not-followed"}]})
    }

    #[test]
    fn what_is_not_known_is_never_a_zero() {
        for (terminations, expected) in [
            (vec![json!({})], "1 clean 0 0 0 B"),
            (vec![unmeasured()], "1 unknown ? ? ?"),
            (vec![unmeasured(), json!({})], "2 unknown 0+? 0+? 0 B+?"),
            (vec![in_doubt(0)], "1 unknown ? 9 0 B"),
            (vec![in_doubt(2)], "1 failed 2+? 9 0 B"),
        ] {
            let table = table(&rows(&terminations), Layout::default());
            let cells = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
            assert_eq!(cells[1..cells.len() - 1].join(" "), expected);
        }
    }

    #[test]
    fn it_fits_120_columns_with_its_advice() {
        let mut long = in_doubt(123_456);
        (long["namespace"], long["workload"]) = ("n".repeat(20).into(), "w".repeat(30).into());
        let text = draw(&rows(&[long]), Layout { has_namespaces: true, ..Layout::default() });
        assert!(
            text.contains("kubectl patch") && text.lines().all(|line| line.len() <= text::WIDTH),
            "{text}"
        );
    }

    #[test]
    fn a_check_passes_only_on_what_is_known_to_be_clean() {
        for (terminations, has_gap, expected) in [
            (vec![json!({})], false, 0),
            (vec![json!({"requestsCut": 1})], true, 1),
            (vec![json!({"doubts": null, "bytesLost": 1})], false, 1),
            (vec![in_doubt(0)], false, 3),
            (vec![json!({}), unmeasured()], false, 3),
            (vec![json!({"bytesUnknown": true})], false, 3),
            (vec![json!({})], true, 3),
        ] {
            let gaps = Vec::from_iter(has_gap.then(String::new));
            assert_eq!(
                exit_code(verdict(&rows(&terminations), &gaps).0),
                expected,
                "{terminations:?}"
            );
        }
    }
}
