//! The commands that act on the server's whole state: `reissue`, `import`, `backup` and `restore`.

use std::path::Path;

use anyhow::Result;
use tracing::{info, warn};

use glowplug_base::failure::Failure;
use glowplug_base::text;
use glowplug_cli::output::print;
use glowplug_server::store::{Folder, backup};
use glowplug_server::{import, reissue, restore};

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

pub fn backup(folder: &Folder, file: &Path) -> Result<(), Failure> {
    backup::take(folder, file)?;
    print(format_args!(
        "wrote {}, which holds the cluster's keys\n",
        file.display()
    ));
    Ok(())
}

pub fn restore(folder: &Folder, file: &Path) -> Result<(), Failure> {
    let restored = restore::run(folder, file, text::unix_now())?;
    if !restored.keeps_retirements {
        warn!(
            "there was no existing state to copy retirements from, so any machine that was retired after the backup is trusted again; retire those machines again"
        );
    }
    print(format_args!(
        "restored {}; {} reinstall(s) cancelled\n",
        file.display(),
        restored.cancelled_reinstalls
    ));
    if let Some(earlier) = restored.earlier {
        print(format_args!(
            "the previous state is kept as {}\n",
            earlier.display()
        ));
    }
    Ok(())
}
