//! A table of text, whose columns of numbers align themselves.

use std::fmt;

use comfy_table::{CellAlignment, LineStyle, TableStyle};

use super::printable;

/// Rows under a caption and a header.
#[derive(Debug, Clone)]
pub struct Table {
    pub(super) caption: String,
    pub(super) header: Vec<String>,
    pub(super) rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with no rows yet.
    pub fn new(caption: impl Into<String>, header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { caption: caption.into(), header: header.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Appends a row.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) -> &mut Self {
        self.rows.push(cells.into_iter().collect());
        self
    }

    /// For each column, whether all of its cells start like numbers.
    pub(super) fn numeric_columns(&self) -> Vec<bool> {
        let is_number = |cell: &String| cell.chars().next().is_none_or(|c| c.is_ascii_digit() || "+-".contains(c));
        (0..self.header.len()).map(|column| self.rows.iter().filter_map(|row| row.get(column)).all(is_number)).collect()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |row: &Vec<String>| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>();
        let mut table = comfy_table::Table::new();
        table.load_style(TableStyle::new().header_separator(LineStyle::none().fill('─')));
        table.set_header(cells(&self.header)).add_rows(self.rows.iter().map(cells));
        for (column, _) in table.column_iter_mut().zip(self.numeric_columns()).filter(|(_, numeric)| *numeric) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        write!(f, "{}\n{}", printable(&self.caption), table.trim_fmt())
    }
}
