//! The commands that act on the server's whole state: `reissue` and `import`.

use anyhow::Result;
use tracing::info;

use glowplug_base::failure::Failure;
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::store::Folder;
use glowplug_server::{import, reissue};

pub fn reissue(folder: &Folder) -> Result<String> {
    let reissued = reissue::run(folder)?;
    reissued.left.iter().for_each(|reason| info!("{reason}"));
    Ok(format!(
        "reissued {}\nstart the server, run glowplug node --force on one controller at a time, and restart every pod before the old CA expires\n",
        reissued.names.join(", ")
    ))
}

pub fn import(folder: &Folder, options: &import::Options) -> Result<(), Failure> {
    let imported = import::run(folder, options)?;
    let path = text::shell_quote(&options.output.to_string_lossy());
    let notes: String = imported
        .notes
        .iter()
        .map(|note| format!("- {note}\n"))
        .collect();
    print(format_args!(
        "imported {}, with {} machine(s); no machine was changed\n\n\
         Not carried over, or to be checked:\n{notes}\n\
         Read {path}, then run: {}\n",
        imported.name,
        imported.machines,
        folder.command(&format!("run {path}"))
    ));
    Ok(())
}
