//! The fixtures are compiled in, so adding one must rebuild the crate.

fn main() {
    println!("cargo::rerun-if-changed=fixtures");
}
