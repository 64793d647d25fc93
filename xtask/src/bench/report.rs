//! Tables, and a chart of the comparison with other engines.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use serde_json::{Map, Value};

pub type Figures = BTreeMap<String, f64>;

/// Each figure's key and description.
const HEADLINE: [(&str, &str); 13] = [
    ("writes_per_s_1", "durable writes a second, 1 client"),
    ("writes_per_s_32", "the same, 32 clients on one space"),
    ("push_ms", "push an edit of every tenth task, ms"),
    ("catch_up_ms", "catch up on those edits, ms"),
    ("first_sync_ms", "first sync, ms"),
    ("first_sync_bytes", "first sync, bytes downloaded"),
    ("device_mb", "first sync, device's peak MB"),
    ("server_mb", "first sync, server's peak MB"),
    ("slowest_write_ms", "first sync, slowest local write, ms"),
    ("view_ms", "first sync of a 1% view, indexed, ms"),
    ("live_ms", "an edit until seen elsewhere, ms"),
    ("local_write_ms", "a durable local write, ms"),
    ("edit_bytes", "server's disk for an edit, bytes"),
];

pub fn print(header: &[&str], rows: impl IntoIterator<Item = impl Into<comfy_table::Row>>) {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    println!("{table}\n");
}

pub fn read_lines(path: &Path) -> Result<Vec<Map<String, Value>>> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let objects =
        serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    objects
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not JSON Lines", path.display()))
}

pub fn read_peers(path: &Path) -> Result<Vec<(String, Figures)>> {
    let peer = |line: Map<String, Value>| {
        let name = line.get("peer").and_then(Value::as_str).context("a line names no `peer`")?;
        Ok((
            name.into(),
            line.iter().filter_map(|(key, it)| Some((key.clone(), it.as_f64()?))).collect(),
        ))
    };
    read_lines(path)?.into_iter().map(peer).collect()
}

fn rounded(figure: f64) -> String {
    match figure {
        1e6.. => format!("{:.1} M", figure / 1e6),
        10.0.. => format!("{figure:.0}"),
        _ => format!("{figure:.2}"),
    }
}

/// Returns the factor by which `ours` is better than `theirs`.
fn lead(key: &str, ours: f64, theirs: f64) -> f64 {
    if key.starts_with("writes_per_s") { ours / theirs } else { theirs / ours }
}

pub fn compare(ours: &Figures, floors: &Figures, peers: &[(String, Figures)]) {
    let header = ["", "syncd", "bare SQLite"].into_iter().chain(peers.iter().map(|it| &*it.0));
    let row = |(key, name): (&str, &str)| {
        let theirs = |it: &f64| format!("{} ({:.1}×)", rounded(*it), lead(key, ours[key], *it));
        let theirs =
            peers.iter().map(|(_, figures)| figures.get(key).map(theirs).unwrap_or_default());
        let floor = floors.get(key).copied().map(rounded).unwrap_or_default();
        Vec::from_iter([name.into(), rounded(ours[key]), floor].into_iter().chain(theirs))
    };
    print(&Vec::from_iter(header), HEADLINE.map(row));
}

/// Draws a bar for each engine and figure, scaled to that figure's highest value.
pub fn chart(ours: &Figures, peers: &[(String, Figures)]) -> String {
    let engines =
        Vec::from_iter([("syncd", ours)].into_iter().chain(peers.iter().map(|it| (&*it.0, &it.1))));
    let shared = HEADLINE.iter().filter(|(key, _)| peers.iter().any(|it| it.1.contains_key(*key)));
    let (mut svg, panel, mut height) = (String::new(), 34 + 15 * engines.len(), 0);
    for (index, (key, name)) in shared.enumerate() {
        let (x, top) = (10 + index % 2 * 400, 20 + index / 2 * panel);
        let figures =
            Vec::from_iter(engines.iter().filter_map(|it| Some((it.0, *it.1.get(*key)?))));
        let highest = figures.iter().map(|it| it.1).fold(0.0, f64::max);
        let better = if lead(key, 2.0, 1.0) > 1.0 { "more" } else { "less" };
        svg += &format!(
            "<text x='{x}' y='{top}' font-weight='bold'>{name} ({better} is better)</text>\n"
        );
        for (row, (engine, figure)) in figures.into_iter().enumerate() {
            let (y, width) = (top + 17 + 15 * row, (figure / highest * 260.0).max(1.0) as usize);
            let (engine, colour) =
                (engine.replace(['<', '&'], " "), if row == 0 { "#0b6bcb" } else { "#aaa" });
            svg += &format!(
                "<text x='{x}' y='{y}'>{engine}</text>\
                 <rect x='{}' y='{}' width='{width}' height='11' fill='{colour}'/>\
                 <text x='{}' y='{y}'>{}</text>\n",
                x + 60,
                y - 10,
                x + 65 + width,
                rounded(figure)
            );
        }
        height = top + panel - 20;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='800' height='{height}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{svg}</svg>\n"
    )
}
