//! A task list for the terminal. Run two side by side, and stop and start the server.
//!
//! ```sh
//! syncd serve
//! cargo run --example tasks -- ana http://127.0.0.1:4680 "$(syncd token --user ana --space tasks)"
//! ```

use std::error::Error;
use std::sync::mpsc;
use std::thread;

use serde::{Deserialize, Serialize};
use sync_core::Printable;
use sync_device::{Device, Edit, Http, Pick, Space, Status, View};

#[derive(Serialize, Deserialize)]
struct Task {
    title: String,
    done: bool,
}

#[derive(Deserialize)]
struct Row {
    id: String,
    title: String,
    done: bool,
    unsent: bool,
}

enum Input {
    Rows(Vec<Row>),
    Status(Status),
    Line(String),
    Quit,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, user, url, token] = <[String; 4]>::try_from(Vec::from_iter(std::env::args()))
        .map_err(|_| "usage: tasks USER URL TOKEN")?;
    let device = Device::open(format!("{user}-tasks.db"), &user)?;
    let list = device.space("tasks")?;
    list.declare("task", ["title", "done"])?;
    list.subscribe("all", View::of("task"))?;
    let _sync = device.connect(Http::new(&url, token)?)?;

    let rows =
        list.watch("select id, title, done, _pending as unsent from task order by id", ())?;
    let inputs = merge([
        Box::new(rows.flatten().map(Input::Rows)),
        Box::new(device.watch_status().flatten().map(Input::Status)),
        Box::new(typed_lines()),
    ]);
    show_all(&list, inputs)
}

fn obey(list: &Space, rows: &[Row], line: &str) -> Result<(), Box<dyn Error>> {
    let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
    let (number, text) = rest.split_once(' ').unwrap_or((rest, ""));
    let index =
        || number.parse::<usize>().ok().and_then(|it| it.checked_sub(1)).ok_or("give a number");
    let row = || rows.get(index()?).ok_or("there is no such task");
    match command {
        "add" => list.create("task", &Task { title: rest.into(), done: false })?,
        "tick" => list.update("task", &row()?.id, Edit::new().set("done", !row()?.done))?,
        "title" => list.update("task", &row()?.id, Edit::new().set("title", text))?,
        "delete" => list.delete("task", &row()?.id)?,
        "keep" => {
            let conflict = list.conflicts()?.into_iter().next().ok_or("there is no conflict")?;
            let choice = conflict.candidates.get(index()?).ok_or("there is no such choice")?;
            list.resolve(&conflict, Pick::Candidate(choice.id))?
        }
        _ => return Err("that is no command".into()),
    };
    Ok(())
}

// The rest is only the terminal.

fn typed_lines() -> impl Iterator<Item = Input> {
    std::iter::from_fn(|| std::io::stdin().lines().next()?.ok())
        .map(Input::Line)
        .chain([Input::Quit])
}

fn merge(sources: [Box<dyn Iterator<Item = Input> + Send>; 3]) -> mpsc::Receiver<Input> {
    let (sender, inputs) = mpsc::channel();
    for mut source in sources {
        let sender = sender.clone();
        thread::spawn(move || source.all(|input| sender.send(input).is_ok()));
    }
    inputs
}

fn show_all(list: &Space, inputs: mpsc::Receiver<Input>) -> Result<(), Box<dyn Error>> {
    let (mut rows, mut status, mut complaint) = (Vec::new(), String::new(), String::new());
    for input in inputs {
        match input {
            Input::Rows(new) => rows = new,
            Input::Status(new) => {
                status = format!(
                    "{:?}, {} unsent, {} undelivered",
                    new.link, new.pending, new.undelivered
                )
            }
            Input::Line(line) => {
                complaint = obey(list, &rows, line.trim())
                    .err()
                    .map(|it| it.to_string())
                    .unwrap_or_default()
            }
            Input::Quit => break,
        }
        println!("\x1b[H\x1b[2J{status}\n");
        for (row, number) in rows.iter().zip(1..) {
            let (tick, unsent) =
                (if row.done { 'x' } else { ' ' }, if row.unsent { " *" } else { "" });
            println!("{number:>2} [{tick}] {}{unsent}", Printable(&row.title));
        }
        if let Some(conflict) = list.conflicts()?.first() {
            println!("\nTwo people changed a {}:", conflict.field);
            for (choice, number) in conflict.candidates.iter().zip(1..) {
                println!(
                    "  keep {number}: {} by {}",
                    choice.value.clone().unwrap_or(().into()),
                    choice.user
                );
            }
        }
        println!("\nadd TITLE | tick N | title N TITLE | delete N\n{complaint}");
    }
    Ok(())
}
