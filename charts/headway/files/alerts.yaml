groups:
  - name: headway
    rules:
      - alert: HeadwayRunStalled
        expr: |
          max by (namespace, run) (headway_run_phase{phase=~"Starting|Running"}) == 1
          unless max by (namespace, run) (changes(headway_run_step[30m])) > 0
          unless max by (namespace, run) (max_over_time(headway_run_phase{phase!~"Starting|Running"}[30m])) == 1
          and max by (namespace, run) (headway_run_step offset 30m) >= 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.run }} has held its pods for 30 minutes with no new step"
      - alert: HeadwayStalenessHigh
        expr: |
          max by (namespace, run) (headway_staleness) > 2 * max by (namespace, run) (headway_staleness_target)
          and max by (namespace, run) (headway_staleness) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.run }} has had over twice its target staleness for 30 minutes"
      - alert: HeadwayRewardErrors
        expr: |
          sum by (namespace, run) (rate(headway_reward_groups_total{result="reward_error"}[15m]))
            / sum by (namespace, run) (rate(headway_reward_groups_total[15m])) > 0.05
          or max by (namespace, run) (avg_over_time(headway_trainer_last_step{name="reward_error_share"}[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the groups or answers of {{ $labels.namespace }}/{{ $labels.run }} get no reward"
      - alert: HeadwayRestarts
        expr: sum by (namespace, run, role) (increase(headway_run_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.namespace }}/{{ $labels.run }} has died 3 times in 30 minutes"
