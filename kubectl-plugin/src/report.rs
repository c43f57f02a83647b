//! The report's table, and its verdict for a pipeline. Pure.

use drain_api::tables::{seconds, table};
use drain_pod::report::Row;
use indicatif::HumanBytes;

/// The exit code of a check that can neither pass nor fail.
pub const NOT_MEASURED: u8 = 3;

const COLUMNS: [&str; 11] = [
    "NAMESPACE",
    "WORKLOAD",
    "TERMINATIONS",
    "FAILED\n(total)",
    "CONNECTIONS CUT\n(total)",
    "BYTES LOST\n(total)",
    "BYTES SAVED\n(total)",
    "TIME\n(mean)",
    "TIME SAVED\n(total)",
    "TIME ADDED\n(total)",
    "ADVICE",
];

pub fn draw(rows: &[Row]) -> String {
    table(&COLUMNS, rows.iter().map(cells))
}

fn cells(Row { namespace, workload, totals, advice }: &Row) -> Vec<String> {
    let figure = |value: u64, unknown: u64, text: fn(u64) -> String| match unknown {
        0 => text(value),
        _ if value == 0 && unknown >= totals.terminations => "?".to_owned(),
        _ => format!("{}+?", text(value)),
    };
    let (count, bytes) = (|count: u64| count.to_string(), |bytes| HumanBytes(bytes).to_string());
    let unknown = totals.unknown;
    vec![
        namespace.clone(),
        workload.to_string(),
        totals.terminations.to_string(),
        figure(totals.failed_requests(), unknown.failed, count),
        figure(totals.connections_cut, unknown.connections_cut, count),
        figure(totals.bytes_lost, unknown.bytes, bytes),
        figure(totals.bytes_saved, unknown.bytes, bytes),
        totals.mean_ms().map_or("?".to_owned(), seconds),
        figure(totals.saved_ms, unknown.time, seconds),
        figure(totals.added_ms, unknown.time, seconds),
        advice.clone().unwrap_or_default(),
    ]
}

/// The exit code of a check, and what to say of it.
pub fn verdict(rows: &[Row], have_all_answered: bool) -> (u8, Option<String>) {
    let sum = |figure: fn(&Row) -> u64| rows.iter().map(figure).fold(0, u64::saturating_add);
    let requests = sum(|row| row.totals.failed_requests());
    let bytes = sum(|row| row.totals.bytes_lost);
    let connections_cut = sum(|row| row.totals.connections_cut);
    if requests > 0 || bytes > 0 {
        (1, Some(format!("{requests} requests failed, and {bytes} bytes were lost")))
    } else if sum(|row| row.totals.counted) == 0 {
        (NOT_MEASURED, Some("no termination was measured".to_owned()))
    } else if !have_all_answered {
        (NOT_MEASURED, Some("not every node has answered".to_owned()))
    } else if connections_cut > 0 {
        let caveat = format!(
            "no request was seen to fail, but {connections_cut} connections whose requests could not be seen were cut"
        );
        (0, Some(caveat))
    } else {
        (0, None)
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
                "workload": "web", "outcome": "idle", "bytesLost": 0, "bytesSaved": 0, "endedAtMs": 0,
                "requestsCut": 0, "connectionsRefused": 0, "connectionsCut": 0,
            });
            all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            report.add(serde_json::from_value(all).unwrap());
        }
        report.rows(None)
    }

    #[test]
    fn what_is_not_known_is_never_a_zero() {
        let unmeasured =
            || json!({"requestsCut": null, "connectionsCut": null, "bytesUnknown": true});
        for (terminations, expected) in [
            (vec![json!({})], ["0", "0", "0 B", "0.0s"]),
            (vec![unmeasured()], ["?", "?", "?", "0.0s"]),
            (vec![unmeasured(), json!({})], ["0+?", "0+?", "0 B+?", "0.0s"]),
            (vec![json!({"connectionsCut": 8})], ["?", "8", "0 B", "0.0s"]),
            (
                vec![json!({"connectionsCut": 8, "connectionsRefused": 2})],
                ["2+?", "8", "0 B", "0.0s"],
            ),
            (vec![json!({"gate": {}})], ["0", "0", "0 B", "?"]),
        ] {
            let cells = cells(&rows(&terminations)[0]);
            assert_eq!([3, 4, 5, 8].map(|column| cells[column].as_str()), expected);
        }
    }

    #[test]
    fn a_check_passes_only_on_what_was_measured() {
        for (terminations, have_all_answered, expected) in [
            (vec![json!({})], true, 0),
            (vec![json!({"connectionsCut": 1})], true, 0),
            (vec![json!({"requestsCut": 1})], false, 1),
            (vec![json!({"requestsCut": null, "bytesLost": 1})], true, 1),
            (vec![], true, 3),
            (vec![json!({"requestsCut": null})], true, 3),
            (vec![json!({})], false, 3),
        ] {
            let (code, _) = verdict(&rows(&terminations), have_all_answered);
            assert_eq!(code, expected, "{terminations:?}");
        }
    }
}
