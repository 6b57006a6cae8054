//! `glowplug disks`.

use anyhow::Result;

use glowplug_base::text;
use glowplug_installer::disk::choose::{self, Verdict};
use glowplug_installer::disk::inventory::Machine;
use glowplug_installer::disk::selector::Selector;

use super::output::print;

#[derive(clap::Args)]
pub struct DisksArgs {
    /// Check each disk against this selector, such as transport=nvme,size>400G
    #[arg(short, long, value_name = "SELECTOR")]
    disk: Option<String>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &DisksArgs) -> Result<()> {
    let selector = |input: &str| {
        Selector::parse(&if Selector::is_selector(input) {
            input.to_owned()
        } else {
            format!("path={input}")
        })
    };
    let verdicts = choose::by_selector(
        &Machine::this(),
        &args
            .disk
            .as_deref()
            .map(selector)
            .transpose()?
            .unwrap_or_default(),
    );
    if args.json {
        print(format_args!(
            "{}\n",
            serde_json::to_string_pretty(&verdicts)?
        ));
    } else {
        print(text::table(
            &[
                "DISK",
                "SIZE",
                "TRANSPORT",
                "ROTATIONAL",
                "MODEL",
                "SERIAL",
                "WWN",
                "VERDICT",
            ],
            verdicts.iter().map(row).collect(),
        ));
    }
    Ok(())
}

fn row(verdict: &Verdict) -> Vec<String> {
    let Verdict {
        facts,
        chosen,
        reason,
        used_by,
        ..
    } = verdict;
    let [model, serial, wwn] = [&facts.model, &facts.serial, &facts.wwn]
        .map(|fact| text::excerpt(fact.as_deref().unwrap_or("-")));
    let verdict = [format!(
        "{}: {reason}",
        if *chosen { "chosen" } else { "not chosen" }
    )]
    .into_iter()
    .chain(used_by.iter().cloned());
    let rotational = if facts.rotational { "yes" } else { "no" }.to_owned();
    vec![
        facts.path.clone(),
        text::size(facts.size),
        facts.transport.clone(),
        rotational,
        model,
        serial,
        wwn,
        verdict.collect::<Vec<_>>().join("; "),
    ]
}
