//! Keeps the reference tables in `docs/` equal to the definitions. `UPDATE_DOCS=1` rewrites them.

use std::fmt::Write;
use std::{env, fs};

use super::keys::{SECTIONS, Scope, Shape};
use super::kube_vip::table::{FileKey, TABLE, Treatment};

const MARK: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test --lib docs -->\n";

fn assert_page_ends_with(page: &str, tables: &str) {
    let path = format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    let (prose, generated) = text.split_once(MARK).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, [prose, MARK, tables].concat()).unwrap();
    } else {
        assert!(generated == tables, "{page} is out of date. Run: UPDATE_DOCS=1 cargo test --lib docs");
    }
}

#[test]
fn the_reference_lists_every_setting() -> std::fmt::Result {
    let mut tables = String::new();
    for section in SECTIONS {
        let scope = if section.scope == Scope::Process { " (not in a group)" } else { "" };
        writeln!(tables, "\n### {}{scope}\n\n| Key | Value | Default | Meaning |\n|---|---|---|---|", section.title)?;
        for key in section.keys {
            let more = if matches!(key.shape, Shape::List | Shape::Files | Shape::Texts) { "..." } else { "" };
            let default = key.default.or((key.shape == Shape::Switch).then_some("false"));
            let default = default.map(|default| format!("`{default}`")).unwrap_or_default();
            let [value, help] = [key.placeholder, key.help].map(|text| text.replace('|', "\\|"));
            writeln!(tables, "| `{}` | `{value}{more}` | {default} | {help}. |", key.name)?;
        }
    }
    assert_page_ends_with("reference/configuration.md", &tables);
    Ok(())
}

#[test]
fn the_compatibility_page_lists_every_setting_of_kube_vip() -> std::fmt::Result {
    let mut tables = String::new();
    for (title, rows) in TABLE {
        writeln!(tables, "\n### {title}\n\n| Variable | Flag | File key | In vipd |\n|---|---|---|---|")?;
        for row in *rows {
            let names = |are_flags| {
                let names = row.names().filter(|name| name.starts_with('-') == are_flags);
                names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
            };
            let file_key = if let FileKey::Read(key) = row.file_key { format!("`{key}`") } else { String::new() };
            let treatment = match row.treatment {
                Treatment::Honoured(how) => format!("Honoured. {how}"),
                Treatment::Ignored(why) => format!("Ignored: {why}"),
                Treatment::Refused(feature, None, instead) => format!("**Refused**: {feature}. {instead}"),
                Treatment::Refused(feature, Some(switch), instead) => {
                    format!("**Refused** with `{switch}`: {feature}. {instead}")
                }
            };
            writeln!(tables, "| {} | {} | {file_key} | {treatment} |", names(false), names(true))?;
        }
    }
    assert_page_ends_with("reference/kube-vip-settings.md", &tables);
    Ok(())
}
