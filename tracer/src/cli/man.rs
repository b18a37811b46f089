//! `dnsdrop man`: one manual page that covers every command.

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

const EXIT_STATUS: &str = "\
.SH \"EXIT STATUS\"
0 when it did its job, whatever it found; 1 when it could not; 2 for wrong usage;
3 with \\fB\\-\\-fail\\-on\\-findings\\fR when a failure was recorded.
";

pub fn run() -> Result<ExitCode> {
    let mut cli = super::Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut page = Vec::new();
    let man = Man::new(cli.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    for command in cli
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
    {
        let man = Man::new(command.clone());
        let mut body = Vec::new();
        man.render_synopsis_section(&mut body)?;
        man.render_description_section(&mut body)?;
        man.render_options_section(&mut body)?;
        page.extend(format!(".SH \"DNSDROP {}\"\n", command.get_name().to_uppercase()).bytes());
        page.extend(String::from_utf8(body)?.replace("\n.SH ", "\n.SS ").bytes());
    }
    page.extend(EXIT_STATUS.bytes());
    super::print(page)?;
    Ok(ExitCode::SUCCESS)
}
