//! Generates the manual's reference pages for commands and flags.

use clap::{Arg, Command, CommandFactory};

fn row(argument: &Arg) -> String {
    let takes_value = argument.get_action().takes_values();
    let value =
        (argument.get_value_names().and_then(|names| names.first())).filter(|_| takes_value);
    let short = argument.get_short().map(|letter| format!("-{letter},"));
    let long = argument.get_long().map(|name| format!("--{name}"));
    let words: Vec<_> = [short, long, value.map(ToString::to_string)]
        .into_iter()
        .flatten()
        .collect();
    let mut meaning = argument
        .get_help()
        .map(ToString::to_string)
        .unwrap_or_default();
    let choices = argument.get_possible_values();
    if takes_value && !choices.is_empty() {
        let names = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
        meaning += &format!(" [one of: {}]", names.join(", "));
    }
    if let Some(default) = argument
        .get_default_values()
        .first()
        .filter(|_| takes_value)
    {
        meaning += &format!(" [default: {}]", default.to_string_lossy());
    }
    format!(
        "| `{}` | {} |\n",
        words.join(" "),
        meaning.trim().replace('|', r"\|")
    )
}

/// Returns the section for a command and its subcommands. Global flags are listed only once, in the
/// section for the program itself.
fn section(command: &mut Command, is_program: bool) -> String {
    let name = command
        .get_bin_name()
        .unwrap_or(command.get_name())
        .to_owned();
    let (usage, level) = (
        command.render_usage().to_string(),
        if is_program { "#" } else { "\n##" },
    );
    let about = command
        .get_about()
        .map(ToString::to_string)
        .unwrap_or_default();
    let mut text = format!("{level} {name}\n\n{about}.\n\n```text\n{usage}\n```\n");
    let is_listed = |argument: &&Arg| {
        let is_global = argument.is_global_set() || argument.get_id() == "help";
        !argument.is_hide_set() && (is_program || !is_global)
    };
    let rows: String = command.get_arguments().filter(is_listed).map(row).collect();
    if !rows.is_empty() {
        text += &format!("\n| Argument | Meaning |\n|---|---|\n{rows}");
    }
    text.extend(command.get_after_help().map(|note| format!("\n{note}\n")));
    for subcommand in command.get_subcommands_mut() {
        if !subcommand.is_hide_set() && subcommand.get_name() != "help" {
            text += &section(subcommand, false);
        }
    }
    text
}

#[test]
fn the_reference_of_commands_is_current() {
    for mut program in [glowplug_cli::Cli::command(), crate::Cli::command()] {
        program.build();
        let name = format!("{}.md", program.get_name());
        super::assert_current(&name, &section(&mut program, true));
    }
}
