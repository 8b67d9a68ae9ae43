//! The service's settings file, written from the command line's own definition.

use clap::{Arg, Command};

const HEADER: &str = "\
# Settings of the hipleak service. Each is an option of `hipleak serve`, shown with its default.
# To change one, remove its `#`, edit the value and run `systemctl restart hipleak`.
# An empty value is the same as none. The unit provides the state folder and the group: leave those.
";
const WIDTH: usize = 98;
const UNIT: &str = include_str!("../../../packaging/systemd/hipleak.service");

/// Every variable that `serve` reads, explained and commented out.
pub fn render(hipleak: &Command) -> String {
    let options = options_of_serve(hipleak);
    let entries = options.iter().filter_map(entry);
    let sections: Vec<_> = std::iter::once(HEADER.to_owned()).chain(entries).collect();
    sections.join("\n")
}

fn options_of_serve(hipleak: &Command) -> Vec<Arg> {
    let mut hipleak = hipleak.clone();
    hipleak.build(); // Hands the global options down.
    let options = hipleak
        .find_subcommand("serve")
        .into_iter()
        .flat_map(Command::get_arguments);
    options
        .filter(|option| !option.is_hide_set())
        .cloned()
        .collect()
}

fn entry(option: &Arg) -> Option<String> {
    let variable = option.get_env()?.to_str()?;
    let defaults = option.get_default_values().join(",".as_ref());
    let default = set_by_unit(variable).or(defaults.to_str())?;
    let comment = comment(&explanation(option));
    Some(format!("{comment}#{variable}={default}\n"))
}

/// The file overrides the unit, so it has to show the unit's value.
fn set_by_unit(variable: &str) -> Option<&'static str> {
    let start = format!("Environment={variable}=");
    UNIT.lines().find_map(|line| line.strip_prefix(&start))
}

fn explanation(option: &Arg) -> String {
    let help = option.get_long_help().or(option.get_help());
    let mut sentences: Vec<_> = help.iter().map(ToString::to_string).collect();
    let choices = option.get_possible_values();
    if !choices.is_empty() {
        let names: Vec<_> = choices
            .iter()
            .map(clap::builder::PossibleValue::get_name)
            .collect();
        sentences.push(format!("One of: {}", names.join(", ")));
    }
    if option.get_value_delimiter() == Some(',') {
        sentences.push("Separate several with commas".to_owned());
    }
    sentences
        .iter()
        .flat_map(|text| [text.trim_end_matches('.'), ". "])
        .collect()
}

fn comment(text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("# {word}")),
        }
    }
    lines.iter().flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use hipleak_daemon::cli::command;

    use super::*;

    #[test]
    fn every_option_of_serve_is_in_the_file_with_an_explanation() {
        let (options, file) = (options_of_serve(&command()), render(&command()));
        let flags: Vec<_> = options
            .iter()
            .filter_map(Arg::get_long)
            .filter(|&flag| flag != "help")
            .collect();
        assert!(flags.contains(&"web.listen-address"));
        for flag in flags {
            let variable = flag.to_uppercase().replace(['.', '-'], "_");
            assert!(
                file.contains(&format!(".\n#HIPLEAK_{variable}=")),
                "--{flag} is missing"
            );
        }
    }

    #[test]
    fn the_file_changes_nothing_until_it_is_edited() {
        let file = render(&command());
        assert!(
            file.lines()
                .all(|line| line.is_empty() || line.starts_with('#'))
        );
        assert!(file.contains("\n#HIPLEAK_WEB_LISTEN_ADDRESS=127.0.0.1:10477\n"));
        assert!(file.contains("\n#HIPLEAK_GROUP=hipleak\n"));
    }

    #[test]
    fn choices_and_lists_are_explained() {
        let option = Arg::new("runtime")
            .env("HIPLEAK_RUNTIME")
            .help("Runtimes to watch")
            .value_parser(["hip", "hsa"])
            .value_delimiter(',')
            .default_values(["hip", "hsa"]);
        assert_eq!(
            entry(&option).unwrap(),
            "# Runtimes to watch. One of: hip, hsa. Separate several with commas.\n\
             #HIPLEAK_RUNTIME=hip,hsa\n"
        );
    }
}
