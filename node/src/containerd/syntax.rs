//! The TOML that our parser reads, but the library of an older containerd does not.

use std::path::Path;

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use crate::source::{FileProblem, Origin};
use crate::version::Version;

/// The first release whose library reads TOML 1.1.
const READS_TOML_1_1: Version = Version(2, 4, 0);

pub(super) fn check(path: &Path, text: &str, containerd: Version) -> Result<(), FileProblem> {
    if containerd >= READS_TOML_1_1 {
        return Ok(());
    }
    // Each library takes a little of TOML 1.1: containerd 1's the line breaks, and 2's the `\e`.
    let is_second = containerd >= Version(2, 0, 0);
    let mut brackets = Vec::new();
    let mut previous = TokenKind::Newline;
    for token in Source::new(text).lex().filter(|token| token.kind() != TokenKind::Whitespace) {
        let is_in_braces = brackets.last() == Some(&TokenKind::LeftCurlyBracket);
        let spelled = text.get(token.span().start()..token.span().end()).unwrap_or_default();
        let fault = match token.kind() {
            TokenKind::Newline if is_in_braces && is_second => {
                Some(("a line break between braces", "join the lines"))
            }
            TokenKind::RightCurlyBracket if is_in_braces && previous == TokenKind::Comma => {
                Some(("a comma before a closing brace", "remove the comma"))
            }
            TokenKind::BasicString | TokenKind::MlBasicString
                if has_new_escape(spelled, is_second) =>
            {
                Some((r"the escape \e or \x", "double the backslash, or use single quotes"))
            }
            _ => None,
        };
        if let Some((what, remedy)) = fault {
            let origin = Origin::offset(path, text.as_bytes(), token.span().start());
            let message = format!("containerd {containerd} refuses {what}, which is TOML 1.1");
            return Err(FileProblem::invalid(origin, message, remedy));
        }
        match token.kind() {
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                brackets.push(token.kind())
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => drop(brackets.pop()),
            _ => {}
        }
        previous = token.kind();
    }
    Ok(())
}

fn has_new_escape(string: &str, knows_e: bool) -> bool {
    let unpaired = string.replace(r"\\", "");
    (!knows_e && unpaired.contains(r"\e")) || unpaired.contains(r"\x")
}
