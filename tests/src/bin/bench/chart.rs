//! Draws the teardown benchmark as an SVG.

use std::fmt::Write;

use crate::teardown::{METHODS, PODS, Row};

const LABELS: usize = 90;
const PANEL: usize = 150;
const BAR: f64 = 95.0;
const LINE: usize = 28;
const TOP: usize = 40;

pub fn draw(rows: &[Row; 4]) -> String {
    let time = |kind: &str| {
        let index = PODS.iter().position(|&name| name == kind).unwrap();
        move |row: &Row| {
            let seconds = row.seconds[index].median();
            (seconds / 30.0, format!("{seconds:.*} s", if seconds < 1.0 { 2 } else { 1 }))
        }
    };
    // Each gives a bar's length from 0 to 1, and its label.
    type Measure<'a> = &'a dyn Fn(&Row) -> (f64, String);
    let panels: [(&str, Measure); 5] = [
        ("Bytes delivered", &|row| (row.percent() / 100.0, format!("{:.0}%", row.percent()))),
        ("Peers left hanging", &|row| {
            (row.hanging as f64 / row.peers as f64, format!("{} of {}", row.hanging, row.peers))
        }),
        ("Teardown: idle pod", &time("idle")),
        ("slow reader", &time("slow")),
        ("dead peer", &time("dead peer")),
    ];

    let (width, height) = (LABELS + PANEL * panels.len() + 10, TOP + LINE * rows.len() + 8);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" font-size=\"12\" fill=\"#222\">\n\
         <rect width=\"{width}\" height=\"{height}\" fill=\"#fff\"/>\n"
    );
    for (line, name) in METHODS.iter().enumerate() {
        writeln!(svg, r#"<text x="10" y="{}">{name}</text>"#, TOP + LINE * line + 13).unwrap();
    }
    for (column, (title, measure)) in panels.iter().enumerate() {
        let x = LABELS + PANEL * column;
        writeln!(svg, r#"<text x="{x}" y="24" font-weight="bold">{title}</text>"#).unwrap();
        for (line, (row, name)) in rows.iter().zip(METHODS).enumerate() {
            let (share, label) = measure(row);
            let (y, length) = (TOP + LINE * line, (share * BAR).clamp(1.0, BAR).round() as usize);
            let colour = if name == "cni-drain" { "#1668b8" } else { "#a9b0b8" };
            writeln!(
                svg,
                r#"<rect x="{x}" y="{y}" width="{length}" height="18" fill="{colour}"/>"#
            )
            .unwrap();
            writeln!(svg, r#"<text x="{}" y="{}">{label}</text>"#, x + length + 5, y + 13).unwrap();
        }
    }
    svg + "</svg>\n"
}
