//! Streams the items of a JSON Lines file or a JSON array, each with the line that it begins on.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// The maximum item size. No write is larger than a request, so reading further would only waste memory.
const MAX_ITEM_BYTES: u64 = 16 << 20;

pub struct Input {
    name: String,
    reader: Box<dyn BufRead>,
}

/// Formats a JSON error without its position, which is relative to the item and not to the file.
pub fn explain(error: &serde_json::Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    let message = error.to_string().replace(&place, "");
    if error.is_data() {
        message
    } else {
        format!("not valid JSON: {message}, at column {}", error.column())
    }
}

impl Input {
    /// Opens a file, or standard input for `-`, and skips its byte-order mark.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, mut reader): (_, Box<dyn Read>) = match path == Path::new("-") {
            true => ("standard input".into(), Box::new(io::stdin())),
            false => {
                let name = path.display().to_string();
                let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
                // It draws only on a terminal, and clears itself.
                let style = ProgressStyle::with_template("{bar:30} read {bytes} of {total_bytes}")?;
                let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
                (name, Box::new(bar.wrap_read(file)))
            }
        };
        let mut start = Vec::new();
        reader
            .by_ref()
            .take(3)
            .read_to_end(&mut start)
            .with_context(|| format!("cannot read {name}"))?;
        match start[..] {
            [0xef, 0xbb, 0xbf] => start.clear(),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("{name} is in UTF-16; save it as UTF-8"),
            _ => {}
        }
        Ok(Self { name, reader: Box::new(BufReader::new(Cursor::new(start).chain(reader))) })
    }

    /// Calls `take` with each item's JSON, and returns the item count. An error includes the line number.
    pub fn for_each(mut self, mut take: impl FnMut(&RawValue) -> Result<()>) -> Result<u64> {
        let (line, mut items) = (Cell::new(1), 0);
        let mut take = |item: &RawValue| take(item).map(|()| items += 1);
        let result = self.skip_blanks(&line).and_then(|first| match first {
            Some(b'[') => self.array(&line, &mut take),
            _ => self.lines(&line, &mut take),
        });
        result.with_context(|| {
            format!("nothing was queued, because of line {} of {}", line.get(), self.name)
        })?;
        Ok(items)
    }

    fn skip_blanks(&mut self, line: &Cell<u64>) -> Result<Option<u8>> {
        loop {
            match self.reader.fill_buf()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() => {
                    line.update(|line| line + u64::from(byte == b'\n'))
                }
                first => return Ok(first),
            }
            self.reader.consume(1);
        }
    }

    fn lines(
        &mut self,
        line: &Cell<u64>,
        take: &mut dyn FnMut(&RawValue) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = Vec::new();
        while self.reader.by_ref().take(MAX_ITEM_BYTES + 1).read_until(b'\n', &mut bytes)? > 0 {
            ensure!(
                bytes.len() as u64 <= MAX_ITEM_BYTES,
                "it has more than {MAX_ITEM_BYTES} bytes"
            );
            let text = std::str::from_utf8(&bytes)
                .map_err(|_| anyhow!("it is not UTF-8; save the file as UTF-8"))?;
            // Files that were joined end to end have a byte-order mark where each began.
            let text = text.trim_start_matches('\u{feff}').trim_end();
            ensure!(
                !text.contains("}\r{"),
                "its lines end in CR alone; save the file with LF or CRLF"
            );
            if !text.is_empty() {
                let malformed = |error| {
                    anyhow!(
                        "{}; the file must be a JSON array, or have one object a line",
                        explain(&error)
                    )
                };
                take(serde_json::from_str(text).map_err(malformed)?)?;
            }
            line.update(|line| line + 1);
            bytes.clear();
        }
        Ok(())
    }

    fn array(
        &mut self,
        line: &Cell<u64>,
        take: &mut dyn FnMut(&RawValue) -> Result<()>,
    ) -> Result<()> {
        let (item_bytes, mut refusal) = (Cell::new(0), None);
        let mut json = serde_json::Deserializer::from_reader(Counted {
            reader: &mut self.reader,
            line,
            item_bytes: &item_bytes,
        });
        let items = Items(|item: &RawValue| {
            item_bytes.set(0);
            let first_line = line.get().saturating_sub(item.get().matches('\n').count() as u64);
            refusal = take(item).err().map(|error| (first_line, error));
            refusal.is_none()
        });
        let parsed = json.deserialize_seq(items).and_then(|()| json.end());
        match (refusal, parsed) {
            (Some((first_line, error)), _) => {
                line.set(first_line);
                Err(error)
            }
            (_, Err(error)) if error.is_io() => Err(io::Error::from(error).into()),
            (_, parsed) => parsed.map_err(|error| anyhow!(explain(&error))),
        }
    }
}

/// Counts lines and bounds an item. The JSON parser reads byte by byte, so the count is exact.
struct Counted<'a, R> {
    reader: R,
    line: &'a Cell<u64>,
    item_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.item_bytes.get() > MAX_ITEM_BYTES {
            return Err(io::Error::other(format!("an item has more than {MAX_ITEM_BYTES} bytes")));
        }
        let read = self.reader.read(buffer)?;
        self.item_bytes.update(|bytes| bytes + read as u64);
        self.line.update(|line| {
            line + buffer[..read].iter().filter(|byte| **byte == b'\n').count() as u64
        });
        Ok(read)
    }
}

/// Calls the function with each element of an array, until it signals to stop.
struct Items<F>(F);

impl<'de, F: FnMut(&RawValue) -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            if !self.0(&item) {
                return Err(A::Error::custom("the item was rejected"));
            }
        }
        Ok(())
    }
}
