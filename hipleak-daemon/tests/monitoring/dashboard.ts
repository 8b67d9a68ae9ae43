// The type that the dashboard's JSON must have, from Grafana's published schema.
import type * as schema from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeline from "@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as series from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** A type as JSON spells it: with an enum's values in place of its members. */
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

/** The schema leaves a panel's options open; each kind publishes its own, all with defaults. */
type Panel<Kind, Options, Custom> = Omit<schema.Panel, "type" | "options" | "fieldConfig"> & {
  type: Kind;
  options: Partial<Options>;
  fieldConfig: Omit<schema.FieldConfigSource, "defaults"> & {
    defaults: Omit<schema.FieldConfig, "custom"> & { custom?: Partial<Custom> };
  };
};

export type Dashboard = Json<
  Omit<schema.Dashboard, "panels"> & {
    panels: Array<
      | schema.RowPanel
      | Panel<"stat", stat.Options, never>
      | Panel<"state-timeline", timeline.Options, timeline.FieldConfig>
      | Panel<"table", table.Options, table.FieldConfig>
      | Panel<"timeseries", series.Options, series.FieldConfig>
    >;
  }
>;
