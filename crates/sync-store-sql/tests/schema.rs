//! The tables are a stored format. Real databases are tested by `cargo xtask stores`.

#[tokio::test]
async fn the_schemas_are_frozen() {
    let databases = [
        #[cfg(feature = "sqlite")]
        ("sqlite", "sqlite:unused.db"),
        #[cfg(feature = "postgres")]
        ("postgres", "postgres://127.0.0.1/unused"),
        #[cfg(feature = "mysql")]
        ("mysql", "mysql://127.0.0.1/unused"),
    ];
    for (name, url) in databases {
        insta::assert_snapshot!(
            name,
            sync_store_sql::SqlStore::open(url).unwrap().schema().join(";\n")
        );
    }
}
