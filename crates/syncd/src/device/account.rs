//! The server, token and space that a file works with.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::json;
use sync_core::{Printable, SpaceId, UserId, View};
use sync_device::{Device, Error, Http, Space, TokenSource};

use super::commands::Init;
use crate::exit::Exit;
use crate::output::Output;

const SERVER: &str = "server";
const TOKEN: &str = "token";
const SPACE: &str = "space";
const GUEST: &str = "guest";

fn read(token: &str) -> Result<(UserId, BTreeSet<SpaceId>)> {
    // Only the token's middle part is decoded, so surrounding text would be mistaken for part of the token.
    let bare = !token.trim().contains([' ', '"']);
    let read = sync_server::read_unverified(token.trim()).map_err(|error| error.to_string());
    let read =
        if bare { read } else { Err("this is not a token: give it with nothing around it".into()) };
    read.map_err(|why| Exit::SignIn(why).into())
}

fn setting(device: &Device, name: &str) -> Result<String> {
    device
        .setting(name)?
        .with_context(|| format!("the file names no {name}; give it one with `init`, or as a guest with `login --link-account`"))
}

pub fn space(device: &Device) -> Result<Space> {
    Ok(device.space(setting(device, SPACE)?)?)
}

/// Returns `None` for a guest with no server address.
pub fn find_server(device: &Device) -> Result<Option<String>> {
    Ok(device.setting(SERVER)?)
}

fn server(device: &Device) -> Result<String> {
    setting(device, SERVER)
}

pub fn token(device: &Device) -> Result<String> {
    setting(device, TOKEN)
}

/// The transport rereads the token whenever the server rejects it, so `login` affects a running sync.
pub fn transport(device: &Device) -> Result<(String, Http<impl TokenSource>)> {
    let (url, device) = (server(device)?, device.clone());
    let transport =
        Http::new(&url, move || std::future::ready(token(&device).map_err(Into::into)))?;
    Ok((url, transport))
}

/// Checks that the token grants `space`, because a file's space is permanent. A provider's token may list no spaces.
fn check_grant(granted: &BTreeSet<SpaceId>, space: &SpaceId) -> Result<()> {
    if !granted.is_empty() && !granted.contains(space) {
        bail!(Exit::SignIn(format!(
            "the token grants {granted:?}, and not {space:?}; is --space right?"
        )));
    }
    Ok(())
}

pub fn init(
    file: &Path,
    Init { server, token, guest, space, no_subscribe }: Init,
    output: &mut Output,
) -> Result<()> {
    let token = token.filter(|_| !guest);
    if let Some(server) = &server {
        Http::new(server, token.clone().unwrap_or_default())?;
    }
    let (user, granted) =
        token.as_deref().map_or_else(|| Ok((GUEST.parse()?, BTreeSet::new())), read)?;
    check_grant(&granted, &space)?;
    let device = Device::open(file, user)?;
    match device.setting(SPACE)? {
        Some(earlier) if earlier != space.as_str() => {
            bail!("{} works in the space {earlier:?} already; use another file", file.display())
        }
        None if !no_subscribe => device.space(&space)?.subscribe("all", View::all())?,
        _ => {}
    }
    let settings =
        [(SERVER, server.as_deref()), (TOKEN, token.as_deref()), (SPACE, Some(space.as_str()))];
    device.set_settings(settings.into_iter().filter_map(|(name, value)| Some((name, value?))))?;
    let (user, name) = (device.user(), file.to_string_lossy());
    let text = format!("{} is {user}'s device in the space {space}.", Printable(&name));
    output.say(&json!({ "user": user, "space": space, "server": server }), text)
}

/// With `link`, transfers the file to the token's user and renames its space.
pub fn login(
    device: &Device,
    (server, token): (Option<String>, Option<String>),
    link: Option<SpaceId>,
    output: &mut Output,
) -> Result<()> {
    let url = server.map_or_else(|| self::server(device), Ok)?;
    let token = token.map_or_else(|| setting(device, TOKEN), Ok)?;
    Http::new(&url, token.clone())?;
    let (user, granted) = read(&token)?;
    if let Some(new_space) = link {
        check_grant(&granted, &new_space)?;
        // If this process dies between the two, the same command completes it.
        device.link_account(&user, [(space(device)?.id().as_str(), new_space.as_str())])?;
        device.set_settings([(SPACE, new_space.as_str())])?;
    } else if user != *device.user() {
        return Err(Error::WrongUser { owner: device.user().clone(), user }.into());
    }
    device.set_settings([(SERVER, &*url), (TOKEN, &token)])?;
    output.say(
        &json!({ "user": user, "server": url }),
        format_args!("{user} syncs with {}.", Printable(&url)),
    )
}
