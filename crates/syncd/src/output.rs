//! Standard output: human-readable tables, or one JSON object a line. Stored text stays text in both.

use std::fmt::Display;
use std::io::{BufWriter, Stdout, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;
use sync_core::Printable;

/// A long listing is printed as tables of this many rows, so that it streams.
const TABLE_ROWS: usize = 1000;

/// One line of a listing.
pub trait Row: Serialize {
    const HEADER: &[&str];

    fn cells(&self) -> Vec<String>;
}

pub struct Output {
    json: bool,
    stdout: BufWriter<Stdout>,
    table: Option<Table>,
    has_rows: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            stdout: BufWriter::with_capacity(1 << 16, std::io::stdout()),
            table: None,
            has_rows: false,
        }
    }

    /// Prints text as it is, in either mode.
    pub fn line(&mut self, text: impl Display) -> Result<()> {
        Ok(writeln!(self.stdout, "{text}")?)
    }

    /// As [`line`](Self::line), for a library that wants a plain error.
    pub fn raw(&mut self, text: &str) -> std::io::Result<()> {
        writeln!(self.stdout, "{text}")
    }

    /// Prints `value` in JSON mode, and `text` otherwise.
    pub fn say(&mut self, value: &impl Serialize, text: impl Display) -> Result<()> {
        match self.json {
            true => self.line(Printable(&serde_json::to_string(value)?)),
            false => self.line(text),
        }
    }

    pub fn row<R: Row>(&mut self, row: &R) -> Result<()> {
        if self.json {
            return self.say(row, "");
        }
        self.cells(R::HEADER, row.cells())
    }

    pub fn is_json(&self) -> bool {
        self.json
    }

    pub fn is_an_empty_table(&self) -> bool {
        !self.json && !self.has_rows
    }

    /// Adds a row to the human-readable table.
    pub fn cells(&mut self, header: &[impl AsRef<str>], cells: Vec<String>) -> Result<()> {
        self.has_rows = true;
        let table = self.table.get_or_insert_with(|| {
            let mut table = Table::new();
            table
                .load_style(presets::NOTHING)
                .set_header(header.iter().map(|name| Printable(name.as_ref()).to_string()));
            table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
            table
        });
        table.add_row(cells.iter().map(|cell| Printable(cell).to_string()));
        if table.row_count() >= TABLE_ROWS { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        if let Some(table) = self.table.take() {
            self.line(table.trim_fmt())?;
        }
        Ok(self.stdout.flush()?)
    }
}

/// "1 write", "2 writes".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
