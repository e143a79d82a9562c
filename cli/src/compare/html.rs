//! The report as one page, which needs no script and no network.

use super::charts;
use super::report::{Report, StoreReport};
use super::rows::{self, Section, TERMS};
use crate::text;

/// How many colours the style sheet has for stores.
const COLOURS: usize = 6;

pub(super) fn render(report: &Report) -> String {
    let stores: String = report.stores.iter().map(introduce).collect();
    let term = |(term, meaning)| format!("<dt>{term}</dt><dd>{meaning}</dd>\n");
    format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        version = report.version,
        finished = report.finished.replace('T', " ").replace('Z', " UTC"),
        method = rows::method(report),
        stores = stores,
        charts = charts::render(report),
        table = table(report),
        terms = TERMS.map(term).concat(),
    )
}

/// Text for an element or a quoted attribute.
pub(super) fn escape(text: &str) -> String {
    text::printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

/// The class that gives a store its colour.
pub(super) fn swatch(store: &StoreReport) -> String {
    format!("c{}", (store.number - 1) % COLOURS)
}

fn introduce(store: &StoreReport) -> String {
    let mut out = format!(
        "<li class=\"{}\"><b>{}</b> <code>{}</code>",
        swatch(store),
        escape(&store.heading()),
        escape(store.store.as_deref().unwrap_or_default()),
    );
    if let Some(problem) = &store.error {
        let message = escape(&problem.message);
        out += &format!("<p class=\"failed\"><b>Failed:</b> {message}</p>");
    }
    for warning in &store.warnings {
        let warning = escape(warning);
        out += &format!("<p class=\"warning\"><b>Warning:</b> {warning}</p>");
    }
    out + "</li>\n"
}

fn table(report: &Report) -> String {
    let heading = |store: &StoreReport| {
        let (colour, name) = (swatch(store), escape(&store.heading()));
        format!("<th scope=\"col\" class=\"{colour}\">{name}</th>")
    };
    let headings: String = report.stores.iter().map(heading).collect();
    // Each section names the stores again, since the table is taller than a screen.
    let section = |Section { title, rows }| {
        let title = escape(&title);
        let mut out = format!("<tbody><tr><th scope=\"rowgroup\">{title}</th>{headings}</tr>\n");
        for row in rows {
            out += &format!("<tr><th scope=\"row\">{}</th>", escape(&row.label));
            out.extend(row.cells.iter().map(|c| format!("<td>{}</td>", escape(c))));
            out += "</tr>\n";
        }
        out + "</tbody>\n"
    };
    rows::sections(report).into_iter().map(section).collect()
}
