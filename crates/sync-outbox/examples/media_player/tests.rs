use std::process::Command;

use super::*;

const NAME: &str = "tests::assertions_outlive_their_process_and_take_effect_once_and_in_order";

#[test]
fn assertions_outlive_their_process_and_take_effect_once_and_in_order() {
    if let (Ok(path), Ok(url)) = (std::env::var("PLAYER_FILE"), std::env::var("PLAYER_URL")) {
        // This is one of the player's processes. It makes one attempt, and dies without cleaning up.
        let queue = Queue::open(path).unwrap();
        if queue.counts().unwrap().last_write.0 == 0 {
            watch_films(&queue).unwrap();
        }
        queue.deliver(|delivery| send(&url, delivery)).unwrap();
        std::process::exit(queue.counts().unwrap().pending as i32);
    }
    let (directory, backend) = (tempfile::tempdir().unwrap(), Backend::reserve().unwrap());
    let path = directory.path().join("player.db");
    let run_player = || {
        let mut player = Command::new(std::env::current_exe().unwrap());
        player.args(["--exact", NAME]).env("PLAYER_FILE", &path).env("PLAYER_URL", backend.url());
        player.output().unwrap().status.code().unwrap()
    };
    assert_eq!(run_player(), 4);

    let running = backend.start(|request| request % 2 == 0).unwrap();
    assert_eq!([(); 5].map(|()| run_player()), [4, 3, 2, 1, 0], "each answer is lost once");
    assert_eq!(
        running.changes(),
        ["/films/film-9/position=1312", "/films/film-4/watched=true", "/films/film-4/position=0"]
    );
    let undelivered = Queue::open(&path).unwrap().undelivered().unwrap();
    assert_eq!(Vec::from_iter(undelivered.iter().map(|it| &it.target)), ["withdrawn"]);
}
