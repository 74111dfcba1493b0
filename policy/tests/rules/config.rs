use cgward_policy::config::{Config, ConfigError, MAX_CONFIG_BYTES, Rule, RuleAction};

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let clean =
        Config::parse(b"mode = \"audit\"\n[rules]\ndriver = \"refuse\"\nverify = \"off\"\n")
            .unwrap();
    let saved = "\u{feff}# ours\r\nmode='audit'  # for now\r\nrules = { \"driver\" = 'refuse', verify = 'off' }";
    assert_eq!(Config::parse(saved.as_bytes()).unwrap(), clean);
    let actions = [Rule::Driver, Rule::Verify, Rule::Durability].map(|rule| clean.action(rule));
    assert_eq!(actions, [RuleAction::Audit, RuleAction::Off, RuleAction::Audit]);
}

#[test]
fn a_mistake_is_named_with_its_line_and_the_choices() {
    let cases = [
        ("\nmod = 'audit'", ["line 2", "`mod`", "`mode`"]),
        ("[rules]\n\ndrivr = 'off'", ["line 3", "`drivr`", "`driver`"]),
        ("[rules]\ndriver = 'deny'", ["line 2", "`deny`", "`refuse`"]),
    ];
    for (text, details) in cases {
        let message = Config::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(details.iter().all(|detail| message.contains(detail)), "{message}");
    }
    assert_eq!(Config::parse(&[b' '; MAX_CONFIG_BYTES + 1]), Err(ConfigError::TooLarge));
    assert_eq!(Config::parse(b"\xff\xfem\0"), Err(ConfigError::NotText));
}
