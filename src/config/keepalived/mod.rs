//! Turns a `keepalived.conf` into vipd's file. Start at [`translate`].
//!
//! The grammar and the defaults are those of keepalived 2.

mod group;
mod lines;
mod scripts;
mod statement;
#[cfg(test)]
mod tests;
mod trackers;
mod unused;
mod words;

use std::path::Path;

use serde::Serialize;

use self::group::{Context, Group};
use self::statement::Statement;
use super::file::File;
use super::translation::{Place, Remarks, Translation, refused, to_yaml};
use super::{ConfigError, Layer, Loaded, Sources};

const KEY_FILE: &str = "/etc/vipd/key";

/// What keepalived takes from the machine that it runs on.
pub struct Host {
    /// What `@host` lines are compared with.
    pub config_id: String,
    /// Who runs the scripts if the file names nobody.
    pub script_user: String,
}

#[derive(Serialize)]
struct Groups<'a> {
    groups: &'a [Group],
}

/// Whether some line starts as only a line of keepalived's does.
pub fn is_its_file(text: &str) -> bool {
    const STARTS: [&str; 5] = ["vrrp_", "global_defs", "virtual_server", "include ", "! Configuration File"];
    text.lines().any(|line| STARTS.iter().any(|start| line.trim_start().starts_with(start)))
}

pub fn translate(path: &Path, text: &str, host: &Host) -> Result<Translation, ConfigError> {
    let mut remarks = Remarks::default();
    let lines = lines::read(path, text, &host.config_id, &mut remarks)?;
    let root = Statement::root(&Place { file: path.into(), line: 1 }, &lines)?;
    let mut context = Context { root: &root, script_user: host.script_user.clone(), is_strict: false };
    for globals in root.all("global_defs") {
        context.script_user = scripts::user_in(globals, "script_user")?.unwrap_or(context.script_user);
        context.is_strict |= globals.block.iter().any(|setting| setting.keyword == "vrrp_strict");
        // vipd always refuses a root script that another user can change.
        globals.all("enable_script_security").into_iter().for_each(Statement::use_all);
    }

    let groups = groups(&context, &mut remarks)?;
    let needs_key = authentication(&root, &mut remarks);
    // keepalived never runs a definition that nothing tracks.
    for definition in [root.all("vrrp_script"), root.all("vrrp_track_process")].concat() {
        if definition.unused().len() == definition.block.len() {
            remarks.note(&definition.place, format!("{} is left out, as no group tracks it.", definition.name()));
            definition.use_all();
        }
    }
    unused::report(&root, &mut remarks);

    let mut yaml = match &groups[..] {
        [] => {
            let error = ConfigError::new(format!("{} has no vrrp_instance with an address", path.display()));
            return Err(remarks
                .losses
                .iter()
                .fold(error, |error, it| error.note(format!("{}: {}", it.place, it.text))));
        }
        [group] => to_yaml(group)?,
        groups => to_yaml(&Groups { groups })?,
    };
    load(&yaml).map_err(|error| refused(&error))?;
    if needs_key {
        yaml = format!("key-file: {KEY_FILE}\n{yaml}");
    }
    Ok(Translation { yaml, remarks })
}

fn load(yaml: &str) -> Result<Loaded, ConfigError> {
    let mut sources = Sources::new(Layer::default(), [])?;
    sources.default_file = File::parse(Path::new("the translation"), yaml)?;
    sources.load()
}

/// One group for each sync group, and one for each instance that is in none.
fn groups(context: &Context, remarks: &mut Remarks) -> Result<Vec<Group>, ConfigError> {
    let mut instances = context.root.all("vrrp_instance");
    let mut groups = Vec::new();
    for sync_group in context.root.all("vrrp_sync_group") {
        let items = sync_group.items("group");
        let is_member = |name: &str| items.iter().any(|item| item.keyword == name || item.has_argument(name));
        let members = Vec::from_iter(instances.extract_if(.., |instance| is_member(instance.name())));
        groups.extend(Group::read(Some(sync_group), &members, context, remarks)?);
    }
    for instance in instances {
        groups.extend(Group::read(None, &[instance], context, remarks)?);
    }
    Ok(groups)
}

/// Returns whether keepalived signs its adverts, so that vipd must have a key.
fn authentication(root: &Statement, remarks: &mut Remarks) -> bool {
    let instances = root.all("vrrp_instance");
    let blocks =
        Vec::from_iter(instances.iter().flat_map(|it| [it.all("authentication"), it.all("auth_hmac")].concat()));
    blocks.iter().for_each(|block| block.use_all());
    let signs = |block: &&&Statement| {
        block.keyword == "auth_hmac" || block.get("auth_type").is_some_and(|it| it.name() == "AH")
    };
    let signing = blocks.iter().find(signs);
    if let Some(block) = signing {
        remarks.note(
            &block.place,
            format!("vipd signs with a key of its own. Put the same one in {KEY_FILE} on each node."),
        );
    } else if let Some(block) = blocks.first() {
        let text = "auth_pass is left out. VRRP sends it in clear, so it keeps nobody out. For that, add a key-file.";
        remarks.note(&block.place, text);
    }
    signing.is_some()
}
