//! Options that take a list, as people type one: with spaces, and with a stray comma.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, Command, Error};
use wildmatch::WildMatch;

/// What lay between two commas, if anything.
pub type Item<T> = Option<T>;

/// Parses an [`Item`] with another parser.
#[derive(Clone)]
pub struct ItemParser<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for ItemParser<P> {
    type Value = Item<P::Value>;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        text: &OsStr,
    ) -> Result<Self::Value, Error> {
        let text = OsStr::from_bytes(text.as_bytes().trim_ascii());
        let parse = || self.0.parse_ref(command, arg, text);
        (!text.is_empty()).then(parse).transpose()
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

pub fn pattern() -> impl TypedValueParser<Value = Item<WildMatch>> {
    ItemParser(StringValueParser::new().map(|text| WildMatch::new(&text)))
}

pub fn items<T: Clone>(list: &[Item<T>]) -> Vec<T> {
    list.iter().flatten().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_list_takes_spaces_and_stray_commas() {
        let mut hipleak = crate::cli::command();
        hipleak.build();
        let options = hipleak.get_subcommands().flat_map(Command::get_arguments);
        let lists: Vec<_> = options
            .filter(|it| it.get_value_delimiter().is_some())
            .collect();
        assert!(lists.len() >= 7);
        for list in lists {
            let option = list.get_long().unwrap();
            let alone = Arg::new("list").value_delimiter(',').num_args(1..);
            let command =
                Command::new("hipleak").arg(alone.value_parser(list.get_value_parser().clone()));
            let known = list.get_possible_values();
            let item = known.first().map_or("cuda", PossibleValue::get_name);
            let text = format!(" {item} , {item},, ");
            let matches = command.try_get_matches_from(["hipleak", &text]);
            let mut matches = matches.unwrap_or_else(|error| panic!("--{option}: {error}"));
            assert!(
                matches.try_remove_many::<String>("list").is_err(),
                "--{option} keeps its spaces"
            );
        }
        let command = Command::new("hipleak");
        let parse = |text: &str| pattern().parse_ref(&command, None, text.as_ref()).unwrap();
        assert_eq!(
            items(&[" a b*\t", " "].map(parse)),
            [WildMatch::new("a b*")]
        );
    }
}
